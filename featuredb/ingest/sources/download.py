"""Datasets by name, fetched from their makers' addresses and kept in the user's cache folder."""

from __future__ import annotations

import http.client
import os
import shutil
import tempfile
import urllib.request
from pathlib import Path

from ...errors import StorageError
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


def _download(work: Work, url: str, target: Path) -> None:
    """Only a complete download gets the target's name."""
    try:
        with (
            urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
            tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as folder,
        ):
            if response.headers.get_content_type() == "text/html":
                raise OSError("the server sent a web page")
            length = response.headers.get("Content-Length")
            expected = int(length) if length else None
            if expected is not None and expected > shutil.disk_usage(folder).free:
                raise OSError(f"its {expected:,} bytes do not fit in {target.parent}; set FEATUREDB_CACHE")
            partial = Path(folder, target.name)
            with partial.open("wb") as file, work.bar(f"downloading {target.name}", expected) as bar:
                while block := response.read(1 << 20):
                    bar.update(file.write(block))
                if expected is not None and file.tell() != expected:
                    raise OSError(f"the download was cut short at {file.tell():,} of {expected:,} bytes")
                file.flush()
                os.fsync(file.fileno())
            partial.rename(target)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise StorageError(
            f"cannot download {url}: {getattr(error, 'reason', error)}; try again, or save the file as {target}"
        ) from None


def fetch(work: Work, name: str) -> Path:
    """The folder that holds the dataset's files. FEATUREDB_MIRROR names a server that has them as NAME/FILE."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "featuredb")
    folder = Path(os.environ.get("FEATUREDB_CACHE") or home, name)
    folder.mkdir(parents=True, exist_ok=True)
    mirror = os.environ.get("FEATUREDB_MIRROR", "").rstrip("/")
    for url in DATASETS[name]:
        target = folder / url.rpartition("/")[2]
        if not target.exists():
            _download(work, f"{mirror}/{name}/{target.name}" if mirror else url, target)
    work.note(f"the downloaded files are in {folder}")
    return folder
