"""`featuredb doctor`."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import textwrap
from typing import Any

import featuredb

from .display import add_command, printable, size, working

# Roughly what a SATA SSD gives. Below these, the disk is the likely bottleneck of training.
_SLOW_BYTES_PER_SECOND = 500e6
_SLOW_REQUESTS_PER_SECOND = 50_000


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    summary = "test what this machine and disk allow, and say what to do about it"
    parser = add_command(subparsers, "doctor", summary, ["featuredb doctor /mnt/nvme", "featuredb doctor --gpu"], run)
    parser.add_argument("folder", metavar="DIR", nargs="?", default=".", help="gets a temporary file (default: .)")
    parser.add_argument("--gpu", action="store_true", help="instead, check every GPU path against the CPU's result")
    parser.add_argument("--device", help="the torch device that --gpu checks (default: cuda)")
    parser.add_argument("--json", action="store_true", help="print the measurements as one JSON object")


def findings(probe: dict[str, Any], machine_bytes: int) -> list[tuple[str, str, str]]:
    """(subject, result, advice) for each measurement."""
    ring, direct, memory = probe["io_uring"], probe["o_direct"], probe["memory_limit"]
    is_confined = memory < 0.9 * machine_bytes
    cause = (
        "the address space that `ulimit -v` allows"
        if probe.get("memory_limit_by") == "ulimit -v"
        else "this cgroup's limit"
    )
    return [
        (
            "io_uring",
            f"refused: {ring}" if ring else "works",
            "Reads fall back to threads, which give the same rows for more CPU. In Docker, use a seccomp profile that "
            "allows io_uring_setup and io_uring_enter. Elsewhere, check that the sysctl kernel.io_uring_disabled is 0."
            if ring
            else "",
        ),
        (
            "O_DIRECT",
            f"refused: {direct}" if direct else "works",
            "Reads go through the page cache, which takes memory beyond the budget and may flatter the speeds "
            "below. Keep the store on a local ext4 or XFS file system."
            if direct
            else "",
        ),
        (
            "memory",
            size(memory) + (f", {cause}, of {size(machine_bytes)}" if is_confined else ""),
            "A table well under this size is simply mapped. For a larger one, give memory= what training "
            "leaves free" + (", or raise the limit." if is_confined else "."),
        ),
        (
            "bandwidth",
            f"{size(probe['bandwidth'])}/s, in order",
            f"A plan with enough disk reads at about this rate: {(1 << 30) / probe['bandwidth']:.2g} s for each "
            "GiB of rows that miss memory."
            + (
                " That is slow: move the store to a local NVMe disk, or store fewer bytes with featuredb convert."
                if probe["bandwidth"] < _SLOW_BYTES_PER_SECOND
                else ""
            ),
        ),
        (
            "IOPS",
            f"{probe['iops']:,.0f} requests/s, at random",
            f"One request costs as much as {size(probe['bandwidth'] / probe['iops'])} read in order."
            + (
                " Scattered reads are slow here, so give a stream or a plan as much disk= as you can."
                if probe["iops"] < _SLOW_REQUESTS_PER_SECOND
                else " Packing pays off most for rows smaller than that."
            ),
        ),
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
