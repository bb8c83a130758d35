# Wheels for old glibcs and other processors. zig's cc brings its own glibc stubs and Linux headers, so pip supplies it all.

GLIBC := 2.17
# Debian keeps Python's pyconfig.h under /usr/include, which is searched last.
ZIG_CC = $(abspath $(BIN))/python -m ziglang cc -target $(1)-linux-gnu.$(GLIBC) -idirafter /usr/include

.PHONY: dist package-test test-aarch64 wheel-tools

wheel-tools: install
	$(BIN)/pip install -q ziglang auditwheel patchelf

# Each wheel is built from the sdist, so a file that it lacks fails here. abi3 lets this Python's headers serve any CPython.
# auditwheel takes no other processor's tag by name, so it finds the tag, and ls fails unless that is the one asked for.
define wheel
	rm -rf build/wheel-$(1) && mkdir -p build/wheel-$(1) && tar -xf dist/*.tar.gz -C build/wheel-$(1) --strip-components 1
	CC="$(ZIG_CC)" LDSHARED="$(ZIG_CC) -shared" LDFLAGS=-s _PYTHON_HOST_PLATFORM=linux-$(1) \
		$(BIN)/python -m build --wheel --no-isolation build/wheel-$(1) > build/wheel-$(1).log 2>&1 || (cat build/wheel-$(1).log; false)
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --plat auto -w dist build/wheel-$(1)/dist/*.whl
	ls dist/*manylinux_$(subst .,_,$(GLIBC))_$(1)*.whl

endef

ARCHS ?= x86_64 aarch64
dist: wheel-tools
	rm -rf dist && $(BIN)/python -m build --sdist --no-isolation > /dev/null 2>&1
	$(foreach arch,$(ARCHS),$(call wheel,$(arch)))

# Installs this machine's wheel with no compiler allowed, and uses it outside the checkout.
package-test:
	$(MAKE) dist ARCHS=$(shell uname -m)
	folder=$$(mktemp -d -p /var/tmp) && trap 'rm -rf "$$folder"' EXIT && cd "$$folder" && $(PYTHON) -m venv venv \
		&& venv/bin/pip install -q --only-binary :all: $(abspath dist)/*.whl && venv/bin/python $(abspath tests/packaged.py)

# The C tests, built for aarch64. It needs qemu-aarch64, from Debian's qemu-user or conda-forge's qemu-execve-aarch64.
test-aarch64: wheel-tools
	FEATUREDB_CROSS_CC="$(abspath $(BIN))/python -m ziglang cc -target aarch64-linux-musl" FEATUREDB_EMULATOR=qemu-aarch64 \
		$(BIN)/python -m pytest -q tests/native
