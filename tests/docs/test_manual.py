"""Every Python example in the docs and in `help()` runs, and `help()` names every argument."""

import dataclasses
import inspect
import re
import textwrap
from pathlib import Path

import pytest
import torch

import featuredb
import gnn
from featuredb import ingest
from featuredb.adapters import pyg
from featuredb.adapters import torch as datasets

ROOT = Path(__file__).resolve().parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]}
PRELUDES = {
    "sampling.md": "with db.write() as tx: tx.put('graph/weight', np.ones(g.num_edges))",
    "import.md": "x = features",
    "README.md": "import os; os.mkdir('empty'); os.chdir('empty')",
    "passes.md": "from torch_geometric.nn import GraphSAGE; net, model = model, GraphSAGE(8, 8, 2)\n"
    "with db.write() as tx: tx.drop('emb')",
    "pyg.md": "sampler = NeighborSampler(db, [2], time_attr=None)",
    "pytorch.md": "from torch.utils.data import DataLoader\n"
    "batches, augment = [(ids, y[ids]) for ids in batches], lambda batch: batch",
}
CANNOT_RUN = {"dgl.md": "DGL needs an older torch than ours; `make test-dgl` tests what these blocks show"}
OTHER_LANGUAGES = {"", "diff", "sh", "yaml"}
CORE = [featuredb.Database, featuredb.Snapshot, featuredb.Transaction, featuredb.Table, featuredb.Graph, featuredb.Plan]
CORE += [featuredb.Stream, featuredb.Schema, ingest.IdMap]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)


def public():
    found = {f"{m.__name__}.{name}": getattr(m, name) for m in (featuredb, ingest, pyg, datasets) for name in m.__all__}
    found |= {f"gnn.{name}": f for name, f in inspect.getmembers(gnn, inspect.isfunction) if name in gnn.__all__}
    for kind in CORE:
        found |= {f.__qualname__: f for name, f in inspect.getmembers(kind, inspect.isfunction) if name[0] != "_"}
    return found


def example_of(item):
    return textwrap.dedent((inspect.cleandoc(item.__doc__ or "")).partition("Example:\n")[2])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)])
def test_a_pages_examples_run_in_order(given, page):
    """Without a GPU, they run on the CPU."""
    if page in CANNOT_RUN:
        pytest.skip(f"{page}: {CANNOT_RUN[page]}")
    exec(PRELUDES.get(page, ""), given)
    for block in blocks_of(page):
        exec(block if torch.cuda.is_available() else block.replace('"cuda"', '"cpu"'), given)
    assert featuredb.open("g.fdb").verify() == []


def test_no_example_hides_behind_another_kind_of_fence():
    for page, path in PAGES.items():
        languages = re.findall(r"(?:```|~~~)(.*)", path.read_text())
        assert len([each for each in languages if each not in OTHER_LANGUAGES]) == len(blocks_of(page)), page
    assert all(blocks_of(page) for page in [*CANNOT_RUN, *PRELUDES])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name, item in public().items() if example_of(item)])
def test_an_example_in_help_runs(given, name):
    exec(example_of(public()[name]), given)
    assert given["db"].verify() == []


def test_help_names_every_argument_and_has_an_example():
    for name, item in public().items():
        assert item.__doc__, name
        if inspect.isfunction(item) and (arguments := inspect.signature(item).parameters.keys() - {"self"}):
            assert example_of(item) and not arguments - set(
                re.findall(r"\w+", item.__doc__.partition("Example:")[0])
            ), name
        elif inspect.isclass(item) and not (dataclasses.is_dataclass(item) or issubclass(item, Exception)):
            assert item.__repr__ is not object.__repr__, name


def test_every_link_between_pages_leads_somewhere():
    for path in PAGES.values():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
            other = path.parent / target if target else path
            assert other.exists(), (path.name, target)
            headings = re.findall(r"^#+ (.*)", other.read_text(), re.M) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (
                path.name,
                anchor,
            )
