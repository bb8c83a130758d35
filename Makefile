PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# A CPU build of torch is a tenth the size of the default one. Set TORCH=torch for a GPU.
TORCH ?=
CPU_TORCH := torch==2.13.0+cpu
CPU_INDEX := https://download.pytorch.org/whl/cpu
WARNINGS := -std=gnu11 -O2 -Wall -Wextra -Wshadow -Wconversion -Wstrict-prototypes -Wmissing-prototypes -Werror -Icsrc

# Compile only the modules that are used, and only once: the tests start hundreds of interpreters.
export PIP_COMPILE := false
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint sanitize sanitize-threads campaign install clean

demo: $(VENV)/runnable
	$(BIN)/python examples/demo.py

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy featuredb gnn tools examples buildtools
	for file in csrc/*.c csrc/*/*.c; do $(CC) $(WARNINGS) -c $$file -o /dev/null || exit 1; done
	$(CC) $(WARNINGS) -DFDB_NO_IO_URING -c csrc/io/queue_uring.c -o /dev/null

# The core's tests again, on a copy of the package whose C is built with ASan and UBSan.
SANITIZED_TESTS ?= tests/core/test_table.py tests/core/test_graph.py tests/core/test_sampling.py tests/core/test_changes.py \
	tests/codecs/test_values.py tests/codecs/test_paths.py tests/embedding/test_exactness.py tests/passes/test_top_k.py \
	tests/passes/test_propagate.py tests/plan/test_properties.py tests/stream/test_sweeps.py tests/reliability/test_damage.py tests/reliability/test_format.py
# pread shares all but its queue with io_uring. The others take long under ASan, mostly in Python.
UNSANITIZED ?= pread or hub or crawl or test_streams or loader or never_made_dense or kill or fair or pile_up or any_record or any_payload
sanitize: install
	rm -rf build/sanitized
	CFLAGS="-g -fsanitize=address,undefined -fno-sanitize-recover=all" LDFLAGS="-fsanitize=address,undefined" \
		$(BIN)/python -c "import setuptools; setuptools.setup()" -q build -b build/sanitized --build-lib build/sanitized/lib
	cd build/sanitized/lib && LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16:handle_sigbus=0:allocator_may_return_null=1 $(abspath $(BIN))/python -c \
		"import featuredb, pytest, sys; assert 'sanitized' in featuredb.__file__; sys.exit(pytest.main())" \
		-q -s -k "not ($(UNSANITIZED))" $(abspath $(SANITIZED_TESTS))

# The tests of what runs on several threads, under ThreadSanitizer. It cannot follow the test whose ranks fork and then start threads.
THREADED_TESTS ?= tests/embedding/test_exactness.py tests/core/test_threads.py tests/stream/test_learning.py tests/stream/test_sweeps.py tests/adapters/test_pyg_streams.py
sanitize-threads: install
	rm -rf build/threads
	CFLAGS="-g -fsanitize=thread" LDFLAGS="-fsanitize=thread" \
		$(BIN)/python -c "import setuptools; setuptools.setup()" -q build -b build/threads --build-lib build/threads/lib
	cd build/threads/lib && OMP_NUM_THREADS=1 TSAN_OPTIONS=halt_on_error=1:handle_sigbus=0 \
		setarch -R env LD_PRELOAD="$$($(CC) -print-file-name=libtsan.so)" $(abspath $(BIN))/python -c \
		"import featuredb, pytest, sys; assert 'threads' in featuredb.__file__; sys.exit(pytest.main())" \
		-q -s -k "not test_ranks_renew" $(abspath $(THREADED_TESTS))

campaign: install
	FEATUREDB_CAMPAIGN=1 $(BIN)/python -m pytest -q -s tests/reliability tests/native tests/remote tests/embedding

install: $(VENV)/installed

# The demo needs none of the development tools.
$(VENV)/runnable: EXTRAS := gnn
$(VENV)/installed: EXTRAS := gnn,dev
$(VENV)/runnable $(VENV)/installed: pyproject.toml buildtools/native.py $(wildcard csrc/*.[ch] csrc/*/*.[ch])
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
ifeq ($(TORCH),)
	$(BIN)/python -c "import torch" 2> /dev/null || $(BIN)/pip install -q "$(CPU_TORCH)" 2> /dev/null \
		|| $(BIN)/pip install -q --retries 1 --index-url $(CPU_INDEX) torch || $(BIN)/pip install -q torch
else
	$(BIN)/pip install -q "$(TORCH)"
endif
	$(BIN)/pip install -q -e ".[$(EXTRAS)]"
	touch $@ $(VENV)/runnable

clean:
	rm -rf build dist *.egg-info featuredb/io/*.so $(VENV)/installed $(VENV)/runnable

include buildtools/wheels.mk buildtools/frameworks.mk
