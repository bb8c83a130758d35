"""`featuredb doctor`."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import textwrap
from typing import Any, NamedTuple

import featuredb

from .display import add_command, printable, size, working

# Roughly what a SATA SSD gives. Below these, the disk is the likely bottleneck of training.
_SLOW_BYTES_PER_SECOND = 500e6
_SLOW_REQUESTS_PER_SECOND = 50_000
_CONFINED_SHARE = 0.9  # of the machine's memory; a limit below it is someone's choice
_GIB = 1 << 30
_WITHOUT_RING = (
    "Reads fall back to threads, which give the same rows for more CPU. In Docker, use a seccomp profile that "
    "allows io_uring_setup and io_uring_enter. Elsewhere, check that the sysctl kernel.io_uring_disabled is 0."
)
_WITHOUT_DIRECT = (
    "Reads go through the page cache, which takes memory beyond the budget and may flatter the speeds "
    "below. Keep the store on a local ext4 or XFS file system."
)


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    summary = "test what this machine and disk allow, and say what to do about it"
    parser = add_command(subparsers, "doctor", summary, ["featuredb doctor /mnt/nvme", "featuredb doctor --gpu"], run)
    parser.add_argument("folder", metavar="DIR", nargs="?", default=".", help="gets a temporary file (default: .)")
    parser.add_argument("--gpu", action="store_true", help="instead, check every GPU path against the CPU's result")
    parser.add_argument("--device", help="the torch device that --gpu checks (default: cuda)")
    parser.add_argument("--json", action="store_true", help="print the measurements as one JSON object")


class Finding(NamedTuple):
    subject: str
    result: str
    advice: str = ""


def _feature(subject: str, refusal: str | None, advice: str) -> Finding:
    return Finding(subject, f"refused: {refusal}", advice) if refusal else Finding(subject, "works")


def _memory(probe: dict[str, Any], machine_bytes: int) -> Finding:
    limit = probe["memory_limit"]
    advice = "A table well under this size is simply mapped. For a larger one, give memory= what training leaves free"
    if limit >= _CONFINED_SHARE * machine_bytes:
        return Finding("memory", size(limit), f"{advice}.")
    by_ulimit = probe.get("memory_limit_by") == "ulimit -v"
    cause = "the address space that `ulimit -v` allows" if by_ulimit else "this cgroup's limit"
    return Finding("memory", f"{size(limit)}, {cause}, of {size(machine_bytes)}", f"{advice}, or raise the limit.")


def _bandwidth(bandwidth: float) -> Finding:
    advice = f"A plan with enough disk reads at about this rate: {_GIB / bandwidth:.2g} s for each "
    advice += "GiB of rows that miss memory."
    if bandwidth < _SLOW_BYTES_PER_SECOND:
        advice += " That is slow: move the store to a local NVMe disk, or store fewer bytes with featuredb convert."
    return Finding("bandwidth", f"{size(bandwidth)}/s, in order", advice)


def _requests(bandwidth: float, iops: float) -> Finding:
    advice = f"One request costs as much as {size(bandwidth / iops)} read in order."
    if iops < _SLOW_REQUESTS_PER_SECOND:
        advice += " Scattered reads are slow here, so give a stream or a plan as much disk= as you can."
    else:
        advice += " Packing pays off most for rows smaller than that."
    return Finding("IOPS", f"{iops:,.0f} requests/s, at random", advice)


def findings(probe: dict[str, Any], machine_bytes: int) -> list[Finding]:
    return [
        _feature("io_uring", probe["io_uring"], _WITHOUT_RING),
        _feature("O_DIRECT", probe["o_direct"], _WITHOUT_DIRECT),
        _memory(probe, machine_bytes),
        _bandwidth(probe["bandwidth"]),
        _requests(probe["bandwidth"], probe["iops"]),
    ]


def _check_gpu(args: argparse.Namespace) -> int:
    if importlib.util.find_spec("torch") is None:
        raise featuredb.InvalidInputError("--gpu needs PyTorch")
    from . import gpu

    results = {}
    for subject, result in gpu.checks(args.folder, args.device or "cuda"):
        results[subject] = result
        if not args.json:
            print(f"{subject:<20}{printable(result)}", flush=True)
    if args.json:
        print(json.dumps(results, indent=2))
    return int(any(result.startswith("FAILED") for result in results.values()))


def run(args: argparse.Namespace) -> int:
    if not os.path.isdir(args.folder):
        raise featuredb.NotFoundError(f"{args.folder}: no such folder")
    if args.gpu:
        return _check_gpu(args)
    if args.device:
        raise featuredb.InvalidInputError("--device is for --gpu")
    with working("measuring"):
        probe = featuredb.probe(args.folder)
    if args.json:
        print(json.dumps(probe, indent=2))
        return 0
    print(printable(os.path.abspath(args.folder)))
    for subject, result, advice in findings(probe, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        print(f"{subject:<11}{printable(result)}")
        if advice:
            print(textwrap.fill(advice, 100, initial_indent=" " * 11, subsequent_indent=" " * 11))
    return 0
