"""The `featuredb` command. Each module below adds its sub-commands, and imports nothing heavy until one runs."""

from __future__ import annotations

import argparse
import io
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import featuredb

from . import bench, doctor, explain, export, head, importer, info, propagate, remote, report, upkeep
from .display import printable
from .flags import as_flags

_COMMANDS = (importer, export, info, head, upkeep, remote, propagate, explain, report, doctor, bench)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        message = re.sub(r"(:/+)\S*[@?#]\S*", r"\1...", message)  # it quotes arguments, and a URL may have secrets
        self.exit(2, f"{self.prog}: {printable(message)} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="featuredb",
        description="Bring graphs into a feature store, and see what a store is doing.",
        epilog="example:\n  featuredb import pubmed pubmed.fdb && featuredb info pubmed.fdb",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for module in _COMMANDS:
        module.add_parser(subparsers)
    return parser


def _describe(error: Exception) -> str:
    if isinstance(error, featuredb.Error):
        return as_flags(str(error))
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else str(error)
    return f"{type(error).__name__}: {error} (set FEATUREDB_DEBUG=1 for a traceback)"


def _terminate(signal_number: int, frame: object) -> NoReturn:
    sys.exit(128 + signal_number)  # unwinds, so that a half-made store is removed


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # names may be beyond what the locale can print
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _parser()
    args = parser.parse_args(argv)
    if "run" not in args:
        parser.print_help()
        return 2
    previous = signal.signal(signal.SIGTERM, _terminate)
    try:
        status = args.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as in `featuredb head ... | head`; Python would complain again while exiting
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        print("featuredb: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except Exception as error:
        if os.environ.get("FEATUREDB_DEBUG"):
            raise
        print(f"featuredb: {printable(' '.join(_describe(error).splitlines()))}", file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous)
