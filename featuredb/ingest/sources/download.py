"""Datasets by name, fetched from their makers' addresses and kept in the user's cache folder."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ...errors import StorageError
from ...io import fs
from ..base.work import Work

_PLANETOID = "https://github.com/kimiyoung/planetoid/raw/master/data"
_SHCHUR = "https://github.com/shchur/gnn-benchmark/raw/master/data/npz"
_SNAP = "https://snap.stanford.edu"
_OGB = f"{_SNAP}/ogb/data/nodeproppred"
_IGB = "https://igb-public-awsopen.s3.amazonaws.com"
_TIMEOUT_SECONDS = 60

DATASETS = {
    **{
        name: [f"{_PLANETOID}/ind.{name}.{part}" for part in ("allx", "tx", "y", "ally", "ty", "graph", "test.index")]
        for name in ("cora", "citeseer", "pubmed")
    },
    "ppi": [f"{_SNAP}/graphsage/ppi.zip"],
    "reddit": ["https://data.dgl.ai/dataset/reddit.zip"],
    "coauthor-cs": [f"{_SHCHUR}/ms_academic_cs.npz"],
    "coauthor-physics": [f"{_SHCHUR}/ms_academic_phy.npz"],
    **{f"ogbn-{name}": [f"{_OGB}/{name}.zip"] for name in ("arxiv", "products", "proteins", "mag")},
    "ogbn-papers100m": [f"{_OGB}/papers100M-bin.zip"],
    "mag240m": ["https://dgl-data.s3-accelerate.amazonaws.com/dataset/OGB-LSC/mag240m_kddcup2021.zip"],
    **{
        f"igb-{short}-{size}": [f"{_IGB}/igb-{kind}/igb_{kind}_{size}.tar.gz"]
        for short, kind in [("hom", "homogeneous"), ("het", "heterogeneous")]
        for size in ("tiny", "small", "medium")
    },
    "friendster": [f"{_SNAP}/data/bigdata/communities/com-friendster.ungraph.txt.gz"],
}

# The only checksums that these makers publish are IGB's, in its download script.
HASHES = {
    "igb_homogeneous_tiny.tar.gz": "md5:34856534da55419b316d620e2d5b21be",
    "igb_homogeneous_small.tar.gz": "md5:6781c699723529902ace0a95cafe6fe4",
    "igb_homogeneous_medium.tar.gz": "md5:4640df4ceee46851fd18c0a44ddcc622",
    "igb_heterogeneous_tiny.tar.gz": "md5:83fbc1091497ff92cf20afe82fae0ade",
    "igb_heterogeneous_small.tar.gz": "md5:2f42077be60a074aec24f7c60089e1bd",
    "igb_heterogeneous_medium.tar.gz": "md5:7f0df4296eca36553ff3a6a63abbd347",
}
# The others' published counts: of nodes, or of papers where there are types; and of edges as they are stored, where
# sources agree on how to count them.
COUNTS: dict[str, tuple[int, int | None]] = {
    "cora": (2_708, 10_556),
    "citeseer": (3_327, 9_104),
    "pubmed": (19_717, 88_648),
    "ppi": (56_944, None),
    "reddit": (232_965, 114_615_892),
    "coauthor-cs": (18_333, None),
    "coauthor-physics": (34_493, 495_924),
    "ogbn-arxiv": (169_343, 1_166_243),
    "ogbn-products": (2_449_029, 2 * 61_859_140),
    "ogbn-proteins": (132_534, 2 * 39_561_252),
    "ogbn-mag": (736_389, None),
    "ogbn-papers100m": (111_059_956, 1_615_685_872),
    "mag240m": (121_751_666, None),
    "friendster": (65_608_366, 1_806_067_135),
}


def check_counts(name: str, *found: int) -> None:
    for what, count, published in zip(("nodes", "edges"), found, COUNTS.get(name, ()), strict=False):
        if published not in (None, count):
            raise StorageError(
                f"the download of {name} has {count:,} {what}, but the published dataset has {published:,}; delete "
                f"{_folder(name)} to fetch it again, or import that folder if you trust it"
            )


def _folder(name: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "featuredb")
    return Path(os.environ.get("FEATUREDB_CACHE") or home, name)


def _download(work: Work, url: str, target: Path) -> None:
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
            downloader = pooch.HTTPDownloader(shown, 1 << 20, timeout=_TIMEOUT_SECONDS, hooks={"response": check})
            pooch.retrieve(url, HASHES.get(target.name), target.name, target.parent, downloader=downloader)
    except (OSError, ValueError) as error:
        raise StorageError(f"cannot download {url}: {error}; try again, or save the file as {target}") from None
    finally:
        logger.setLevel(level)


def fetch(work: Work, name: str) -> Path:
    """The folder that holds the dataset's files. FEATUREDB_MIRROR names a server that has them as NAME/FILE."""
    folder = _folder(name)
    folder.mkdir(parents=True, exist_ok=True)
    mirror = os.environ.get("FEATUREDB_MIRROR", "").rstrip("/")
    for url in DATASETS[name]:
        target = folder / url.rpartition("/")[2]
        _download(work, f"{mirror}/{name}/{target.name}" if mirror else url, target)
    work.note(f"the downloaded files are in {folder}")
    return folder
