"""Builds csrc/ into the extension featuredb.io._native, with cffi's bindings for csrc/fdb.h."""

import re
from pathlib import Path

import cffi
from setuptools import Extension
from setuptools.command.build_ext import build_ext

SOURCES = Path("csrc")


def _declarations() -> str:
    """Each header that fdb.h includes, and then fdb.h, without the preprocessor's lines, which cffi refuses."""
    interface = (SOURCES / "fdb.h").read_text()
    parts = [(SOURCES / name).read_text() for name in re.findall(r'#include "(.+)"', interface)]
    return re.sub(r"(?m)^#.*", "", "".join([*parts, interface]))


class BuildNative(build_ext):
    def build_extension(self, ext: Extension) -> None:
        ffi = cffi.FFI()
        ffi.cdef(_declarations())
        ffi.set_source(ext.name, '#include "fdb.h"')
        bindings = Path(self.build_temp) / "_native.c"
        bindings.parent.mkdir(parents=True, exist_ok=True)
        ffi.emit_c_code(str(bindings))

        ext.sources = [str(bindings), *sorted(map(str, SOURCES.rglob("*.c")))]
        ext.depends = sorted(map(str, SOURCES.rglob("*.h")))
        ext.include_dirs = [str(SOURCES)]
        arithmetic = ["-ffp-contract=off", "-fno-math-errno"]  # the same bits everywhere, and square roots in vectors
        ext.extra_compile_args = ["-std=gnu11", "-O3", *arithmetic, "-pthread", "-fvisibility=hidden"]
        ext.libraries = ["m"]
        ext.extra_link_args = ["-pthread"]
        super().build_extension(ext)
