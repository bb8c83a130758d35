# DGL, pyg-lib and the floors need an older torch than pip's, so each gets a conda-forge environment of its own.

MICROMAMBA ?= micromamba
CONDA_CREATE = $(MICROMAMBA) create --yes --quiet --override-channels --channel conda-forge --prefix $(CURDIR)/$(@D)

# Tests run from within the environment's folder, so that their subprocesses import its featuredb and not the clone's.
pytest_in = cd $(1) && OMP_NUM_THREADS=1 bin/pytest -q $(abspath $(2))

.PHONY: test-dgl test-pyg-lib test-floors

.venv-dgl/.made: buildtools/frameworks.mk
	rm -rf $(@D)
	$(CONDA_CREATE) python=3.11 pip dgl=2.3.0 'pytorch=2.3.1=cpu*' torchdata=0.7.1
	$(@D)/bin/python -m pip install --quiet pytest hypothesis
	touch $@

.venv-pyg-lib/.made: buildtools/frameworks.mk
	rm -rf $(@D)
	$(CONDA_CREATE) python=3.11 pip pyg-lib=0.4.0 'pytorch=2.7.1=cpu_generic*'
	$(@D)/bin/python -m pip install --quiet pytest hypothesis 'torch_geometric==2.6.*' pandas
	touch $@

# The import makes a broken environment fail, where its tests would only skip. This torch needs NumPy 1.
# pip's complaint about TensorFlow is harmless: conda-forge's DGL brings it in, and nothing here loads it.
test-dgl: .venv-dgl/.made
	.venv-dgl/bin/python -m pip install --quiet . 'numpy<2'
	DGLBACKEND=pytorch .venv-dgl/bin/python -c 'import dgl.graphbolt'
	DGLBACKEND=pytorch .venv-dgl/bin/pytest tests/adapters/test_dgl.py tests/adapters/test_graphbolt.py

PYG_LIB_TESTS ?= tests/adapters/test_pyg_lib.py
test-pyg-lib: .venv-pyg-lib/.made
	.venv-pyg-lib/bin/python -m pip install --quiet .
	.venv-pyg-lib/bin/python -c 'import torch_geometric.typing as found; assert found.WITH_PYG_LIB'
	$(call pytest_in,.venv-pyg-lib,$(PYG_LIB_TESTS))

# The floors are what follows each >= in pyproject.toml, Python's too. Packages without one come at their newest.
floor_of = $(shell sed -n 's/.*"$(1)>=\([0-9.]*\)".*/\1/p' pyproject.toml)
PYTHON_FLOOR = $(shell sed -n 's/^requires-python = ">=\(.*\)"/\1/p' pyproject.toml)
PIP_FLOORS = .venv-floors/bin/python -m pip install --quiet --constraint .venv-floors/floors.txt

# The oldest matplotlib calls pyparsing by names that it has deprecated, so pyparsing stays within its major version.
.venv-floors/.made: buildtools/frameworks.mk pyproject.toml
	rm -rf $(@D)
	$(CONDA_CREATE) python=$(PYTHON_FLOOR) pip numpy==$(call floor_of,numpy) 'pytorch==$(call floor_of,torch) cpu_generic*'
	grep -oE '"[A-Za-z0-9_-]+>=[0-9.]+"' pyproject.toml | tr -d '"' | sed 's/>=/==/' > $(@D)/floors.txt
	$(PIP_FLOORS) setuptools cffi 'pyparsing<4' pytest hypothesis pandas psutil duckdb safetensors \
		torch_geometric pytorch-frame pytorch-lightning torchdata
	touch $@

# The quick tests of each part that leans on a dependency. Training on Pubmed is not quick.
FLOOR_TESTS ?= $(patsubst %,tests/%.py, \
	core/test_database codecs/test_values passes/test_statistics passes/test_top_k embedding/test_loaders tools/test_report \
	ingest/test_arrays ingest/test_datasets ingest/test_exactness ingest/test_exporting ingest/test_formats ingest/test_importing \
	adapters/test_frame adapters/test_pyg_schema adapters/test_pyg_stores \
	gnn/test_aggregators gnn/test_command gnn/test_samplers gnn/test_sparse)
test-floors: .venv-floors/.made
	$(PIP_FLOORS) --no-build-isolation '.[gnn]'
	$(call pytest_in,.venv-floors,$(FLOOR_TESTS)) -k "not pubmed"
