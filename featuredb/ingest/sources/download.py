"""Datasets by name, fetched from their makers' addresses and kept in the user's cache folder."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import StorageError
from ...io import fs
from ..base.work import Work

_PLANETOID = "https://github.com/kimiyoung/planetoid/raw/master/data"
_SHCHUR = "https://github.com/shchur/gnn-benchmark/raw/master/data/npz"
_SNAP = "https://snap.stanford.edu"
_OGB = f"{_SNAP}/ogb/data/nodeproppred"
_OGB_LSC = "https://dgl-data.s3-accelerate.amazonaws.com/dataset/OGB-LSC"
_COMMUNITIES = f"{_SNAP}/data/bigdata/communities"
_IGB = "https://igb-public-awsopen.s3.amazonaws.com"
_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 1 << 20


class Published(NamedTuple):
    urls: list[str]
    nodes: int | None = None  # or papers, where there are types
    edges: int | None = None  # as they are stored, where sources agree on how to count them
    md5: str | None = None  # only IGB's makers publish one, in their download script


def _planetoid(name: str) -> list[str]:
    return [f"{_PLANETOID}/ind.{name}.{part}" for part in ("allx", "tx", "y", "ally", "ty", "graph", "test.index")]


def _igb(kind: str, size: str, md5: str) -> Published:
    return Published([f"{_IGB}/igb-{kind}/igb_{kind}_{size}.tar.gz"], md5=md5)


DATASETS = {
    "cora": Published(_planetoid("cora"), 2_708, 10_556),
    "citeseer": Published(_planetoid("citeseer"), 3_327, 9_104),
    "pubmed": Published(_planetoid("pubmed"), 19_717, 88_648),
    "ppi": Published([f"{_SNAP}/graphsage/ppi.zip"], 56_944),
    "reddit": Published(["https://data.dgl.ai/dataset/reddit.zip"], 232_965, 114_615_892),
    "coauthor-cs": Published([f"{_SHCHUR}/ms_academic_cs.npz"], 18_333),
    "coauthor-physics": Published([f"{_SHCHUR}/ms_academic_phy.npz"], 34_493, 495_924),
    "ogbn-arxiv": Published([f"{_OGB}/arxiv.zip"], 169_343, 1_166_243),
    "ogbn-products": Published([f"{_OGB}/products.zip"], 2_449_029, 2 * 61_859_140),
    "ogbn-proteins": Published([f"{_OGB}/proteins.zip"], 132_534, 2 * 39_561_252),
    "ogbn-mag": Published([f"{_OGB}/mag.zip"], 736_389),
    "ogbn-papers100m": Published([f"{_OGB}/papers100M-bin.zip"], 111_059_956, 1_615_685_872),
    "mag240m": Published([f"{_OGB_LSC}/mag240m_kddcup2021.zip"], 121_751_666),
    "igb-hom-tiny": _igb("homogeneous", "tiny", "34856534da55419b316d620e2d5b21be"),
    "igb-hom-small": _igb("homogeneous", "small", "6781c699723529902ace0a95cafe6fe4"),
    "igb-hom-medium": _igb("homogeneous", "medium", "4640df4ceee46851fd18c0a44ddcc622"),
    "igb-het-tiny": _igb("heterogeneous", "tiny", "83fbc1091497ff92cf20afe82fae0ade"),
    "igb-het-small": _igb("heterogeneous", "small", "2f42077be60a074aec24f7c60089e1bd"),
    "igb-het-medium": _igb("heterogeneous", "medium", "7f0df4296eca36553ff3a6a63abbd347"),
    "friendster": Published([f"{_COMMUNITIES}/com-friendster.ungraph.txt.gz"], 65_608_366, 1_806_067_135),
}


def check_counts(name: str, nodes: int, edges: int) -> None:
    for what, count, published in [("nodes", nodes, DATASETS[name].nodes), ("edges", edges, DATASETS[name].edges)]:
        if published not in (None, count):
            raise StorageError(
                f"the download of {name} has {count:,} {what}, but the published dataset has {published:,}; delete "
                f"{_folder(name)} to fetch it again, or import that folder if you trust it"
            )


def _folder(name: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "featuredb")
    return Path(os.environ.get("FEATUREDB_CACHE") or home, name)


def _download(work: Work, url: str, target: Path, md5: str | None) -> None:
    """Only a complete download with the published hash gets the target's name. One that is there is checked too."""
    import pooch

    def check(response: Any, **_: Any) -> None:
        if response.status_code == 200:
            if response.headers.get("Content-Type", "").startswith("text/html"):
                raise OSError("the server sent a web page")
            size = int(response.headers.get("Content-Length", 0))
            fs.require_room(target.parent, size, "it", "; set FEATUREDB_CACHE")

    logger = pooch.get_logger()
    level = logger.level
    logger.setLevel("WARNING")
    try:
        with work.bar(f"downloading {target.name}", 1) as bar:  # pooch sets the total
            shown = False if bar.disable else bar
            downloader = pooch.HTTPDownloader(shown, _CHUNK_BYTES, timeout=_TIMEOUT_SECONDS, hooks={"response": check})
            pooch.retrieve(url, md5 and f"md5:{md5}", target.name, target.parent, downloader=downloader)
    except (OSError, ValueError) as error:
        raise StorageError(f"cannot download {url}: {error}; try again, or save the file as {target}") from None
    finally:
        logger.setLevel(level)


def fetch(work: Work, name: str) -> Path:
    """The folder that holds the dataset's files. FEATUREDB_MIRROR names a server that has them as NAME/FILE."""
    folder = _folder(name)
    folder.mkdir(parents=True, exist_ok=True)
    mirror = os.environ.get("FEATUREDB_MIRROR", "").rstrip("/")
    for url in DATASETS[name].urls:
        target = folder / url.rpartition("/")[2]
        _download(work, f"{mirror}/{name}/{target.name}" if mirror else url, target, DATASETS[name].md5)
    work.note(f"the downloaded files are in {folder}")
    return folder
