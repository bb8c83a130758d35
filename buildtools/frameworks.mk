# DGL and pyg-lib need an older torch than pip's, so each gets a conda-forge environment of its own.

MICROMAMBA ?= micromamba
CONDA_CREATE = $(MICROMAMBA) create --yes --quiet --override-channels --channel conda-forge --prefix $(CURDIR)/$(@D)

.PHONY: test-dgl test-pyg-lib

.venv-dgl/.made: buildtools/frameworks.mk
	rm -rf $(@D)
	$(CONDA_CREATE) python=3.11 pip dgl=2.3.0 'pytorch=2.3.1=cpu*' torchdata=0.7.1
	$(@D)/bin/python -m pip install --quiet pytest hypothesis
	touch $@

.venv-pyg-lib/.made: buildtools/frameworks.mk
	rm -rf $(@D)
	$(CONDA_CREATE) python=3.11 pip pyg-lib=0.4.0 'pytorch=2.7.1=cpu_generic*'
	$(@D)/bin/python -m pip install --quiet pytest hypothesis 'torch_geometric==2.6.*' pylance pandas
	touch $@

# The import makes a broken environment fail, where its tests would only skip. This torch needs NumPy 1.
# pip's complaint about TensorFlow is harmless: conda-forge's DGL brings it in, and nothing here loads it.
test-dgl: .venv-dgl/.made
	.venv-dgl/bin/python -m pip install --quiet . 'numpy<2'
	DGLBACKEND=pytorch .venv-dgl/bin/python -c 'import dgl.graphbolt'
	DGLBACKEND=pytorch .venv-dgl/bin/pytest tests/adapters/test_dgl.py tests/adapters/test_graphbolt.py

test-pyg-lib: .venv-pyg-lib/.made
	.venv-pyg-lib/bin/python -m pip install --quiet .
	.venv-pyg-lib/bin/python -c 'import torch_geometric.typing as found; assert found.WITH_PYG_LIB'
	.venv-pyg-lib/bin/pytest tests/adapters/test_pyg_*.py tests/passes/test_infer.py
