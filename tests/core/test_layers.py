"""The packages import only what lies below them."""

import ast
import collections
import subprocess
import sys
from pathlib import Path

import pytest

import featuredb

ROOT = Path(__file__).resolve().parents[2]
LAYERS = [
    {"errors", "_arrays", "_sizes", "_progress", "_urls"},
    {"io"},
    {"codecs"},
    {"storage"},
    {"schema", "declarations"},
    {"delivery"},
    {"plan", "stream", "sampling", "passes"},
    {"database", "description", "snapshot", "transaction", "erasure", "remote", "table", "graph", "__init__"},
    {"embedding"},
    {"ingest", "loader"},
    {"adapters"},
]


def imports_of(path):
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [*package[: len(package) + 1 - node.level]] if node.level else []
            yield from ([*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names)


def layer_of(name):
    return next((number for number, names in enumerate(LAYERS) if name in names), 7)


def test_the_core_imports_only_downwards():
    paths = sorted((ROOT / "featuredb").rglob("*.py"))
    assert len(paths) > 30
    for path in paths:
        part = path.relative_to(ROOT).parts[1].removesuffix(".py")
        assert any(part in names for names in LAYERS), path
        for name in imports_of(path):
            assert name[0] not in ("gnn", "featuredb_tools"), path
            if name[0] == "featuredb":
                assert layer_of([*name, "__init__"][1]) <= layer_of(part), (path, name)
                assert len({part, *name[1:2]} & {"plan", "stream", "passes"}) < 2, (path, name)
                assert part == "io" or name[-1] not in ("ffi", "lib", "_native"), (path, name)


def test_the_importers_stages_import_only_earlier_ones():
    stages = ["base", "sources", "formats", "schema", "idmap", "assemble", "datasets", "export", "reading", "importing"]
    for path in (ROOT / "featuredb/ingest").rglob("[!_]*.py"):
        stage = stages.index(path.relative_to(ROOT).parts[2].removesuffix(".py"))
        for name in imports_of(path):
            assert name[:2] != ["featuredb", "ingest"] or stages.index(name[2]) <= stage, (path, name)


@pytest.mark.parametrize("package", ["gnn", "tools"])
def test_the_rest_uses_only_public_names(package):
    used = [name for path in (ROOT / package).rglob("*.py") for name in imports_of(path) if name[0] == "featuredb"]
    assert used
    for name in used:
        assert name[1:2] in ([], ["ingest"], ["adapters"]) or name[1] in featuredb.__all__, name
        assert not any(part.startswith("_") for part in name), name


def test_importing_featuredb_loads_nothing_heavy():
    code = "import sys, featuredb; print(sorted({'torch', 'scipy', 'pyarrow', 'datasketch'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_a_noun_means_one_thing():
    """But for `Sample`, which the core and `gnn` have both released."""
    paths = [path for package in ("featuredb", "gnn", "tools") for path in (ROOT / package).rglob("*.py")]
    classes = (node for path in paths for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef))
    counts = collections.Counter(node.name.lstrip("_") for node in classes)
    assert [name for name, count in counts.items() if count > 1] == ["Sample"]


def test_every_package_is_listed_for_the_wheel():
    """An editable install finds those that are not."""
    listed = (ROOT / "pyproject.toml").read_text()
    for folder, name in {"featuredb": "featuredb", "gnn": "gnn", "tools": "featuredb_tools"}.items():
        for path in (ROOT / folder).rglob("__init__.py"):
            package = ".".join([name, *path.parent.relative_to(ROOT / folder).parts])
            assert f'    "{package}",\n' in listed
