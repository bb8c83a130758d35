"""Builds csrc/ into the extension featuredb.io._native, with cffi's bindings for csrc/fdb.h."""

from pathlib import Path

import cffi
from setuptools import Extension
from setuptools.command.build_ext import build_ext

SOURCES = Path("csrc")


class BuildNative(build_ext):
    def build_extension(self, ext: Extension) -> None:
        header = (SOURCES / "fdb.h").read_text()
        ffi = cffi.FFI()
        ffi.cdef("\n".join(line for line in header.splitlines() if not line.startswith("#")))
        ffi.set_source(ext.name, '#include "fdb.h"')
        bindings = Path(self.build_temp) / "_native.c"
        bindings.parent.mkdir(parents=True, exist_ok=True)
        ffi.emit_c_code(str(bindings))

        ext.sources = [str(bindings), *sorted(map(str, SOURCES.glob("*.c")))]
        ext.depends = sorted(map(str, SOURCES.glob("*.h")))
        ext.include_dirs = [str(SOURCES)]
        arithmetic = ["-ffp-contract=off", "-fno-math-errno"]  # the same bits everywhere, and square roots in vectors
        ext.extra_compile_args = ["-std=gnu11", "-O3", *arithmetic, "-pthread", "-fvisibility=hidden"]
        ext.libraries = ["m"]
        ext.extra_link_args = ["-pthread"]
        super().build_extension(ext)
