"""`python -m gnn train|predict|reproduce|compare`. Each flag is the Python function's argument of the same name."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Collection, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import featuredb as fdb

from .config import MODELS, PLAN_ONLY, PRESETS, Config
from .prediction import OUTPUTS, predict
from .studies import SET_BY, compare, reproduce
from .training import train

_INTERRUPTED = 130  # the shell's exit status for Ctrl-C


def _add_settings(parser: argparse.ArgumentParser, leave_out: Collection[str] = ()) -> None:
    group = parser.add_argument_group("settings")
    group.add_argument("--preset", choices=PRESETS, help="a set of settings, which other flags override")
    for setting in fields(Config):
        if setting.name in leave_out:
            continue
        flag = "--" + setting.name.replace("_", "-")
        rules = setting.metadata
        text = rules["help"] if setting.default is None else f"{rules['help']} (default: {setting.default})"
        if rules["kind"] is bool:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        else:
            group.add_argument(flag, type=rules["kind"], choices=rules.get("choices"), help=text.replace("%", "%%"))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m gnn", description="Train graph neural networks from featuredb.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, text: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name, help=text, description=text, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        sub.set_defaults(run=run)
        sub.add_argument("--progress", action=argparse.BooleanOptionalAction, help="draw bars (default: on a terminal)")
        return sub

    sub = command("train", _train, "train a model, and print its score and the I/O counters")
    sub.add_argument("db", help="the store")
    sub.add_argument("--checkpoint", metavar="FILE", help="save the run here after every epoch")
    sub.add_argument("--resume", action="store_true", help="continue the checkpoint's run, if it exists")
    sub.add_argument("--json", action="store_true", dest="as_json", help="print the result as one line of JSON")
    _add_settings(sub)

    sub = command("predict", _predict, "write predictions or embeddings for every node into the store")
    sub.add_argument("db", help="the store")
    sub.add_argument("--checkpoint", dest="model", metavar="FILE", required=True, help="as written by train")
    sub.add_argument("--output", choices=OUTPUTS, help="default: predictions, or embeddings for a link model")
    sub.add_argument("--table", help="the table to write (default: the output's name)")
    sub.add_argument("--replace", action="store_true", help="replace that table if it exists")
    sub.add_argument("--device", help="cpu (the default), cuda or cuda:N")

    def study(run: Any, out: str, text: str, *leave_out: str) -> argparse.ArgumentParser:
        sub = command(run.__name__, partial(_study, run), f"{text}; run it again to continue")
        sub.add_argument("stores", nargs="+", metavar="[NAME=]DB", help="NAME defaults to DB's stem, such as pubmed")
        sub.add_argument("--out", default=out, metavar="DIR", help=f"for the runs and the tables (default: {out})")
        sub.add_argument("--seeds", nargs="+", type=int, metavar="N", help="default: 0 1 2")
        _add_settings(sub, (*SET_BY[run.__name__], *leave_out))
        return sub

    sub = study(reproduce, "results", "run the BLS-GAN paper's Tables 2, 3 and 4", "plan_per_host")
    sub.add_argument("--models", nargs="+", choices=MODELS, metavar="MODEL", help="default: all")
    sub.add_argument("--depths", nargs="+", type=int, metavar="N", help="default: 2 3 4 5")
    sub.add_argument("--only", choices=("scores", "speed", "report"), help="Tables 2 and 4, Table 3, or no new runs")

    sub = study(compare, "samplers", "train with each layer-wise sampler, all else fixed", *PLAN_ONLY)
    sub.add_argument("--sizes", nargs="+", type=int, metavar="N", help="samples a layer (default: 25 100)")
    return parser


def _train(as_json: bool = False, **arguments: Any) -> None:
    result = train(**arguments)
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(result.summary()) if as_json else result)


def _predict(**arguments: Any) -> None:
    print(f"wrote table {predict(**arguments)!r}")


def _study(run: Any, stores: Sequence[str], **arguments: Any) -> None:
    named = {}
    for store in stores:
        is_named = "=" in store and not Path(store).exists()
        name, path = store.split("=", 1) if is_named else (Path(store).stem, store)
        if name in named:
            raise fdb.InvalidInputError(f"two stores are named {name!r}; tell them apart with NAME=DB")
        named[name] = path
    print(run(named, **arguments))


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(argv))
    try:
        arguments.pop("run")(**arguments)
    except (fdb.Error, OSError) as error:
        print(f"gnn: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0
