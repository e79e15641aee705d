"""`densenet-efficient check`: tests each backend on this machine."""

import argparse
import json

import torch

from ..._text import printable, table
from ...kernels.selection import BACKENDS
from ...kernels.triton import default as triton_default
from ..benchmark import check, system
from ..benchmark.workload import MIB, Json
from ..device import pick_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", default="auto", help="cpu, cuda, ...; auto is the best available"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--save",
        action="store_true",
        help="make Triton the default on this GPU for the dtypes in which it is exact and faster",
    )


def run(args: argparse.Namespace) -> int:
    device = pick_device(None if args.device.lower() == "auto" else args.device, for_workers=True)
    report = {**system.describe(device, torch.float32), "device": str(device), "backends": {}}

    def show(text: str) -> None:
        if not args.json:
            print("\n".join(map(printable, text.split("\n"))), flush=True)

    show(_machine(report))
    for name in BACKENDS:
        report["backends"][name] = check.examine(name, device)
        show("\n" + _backend(name, report["backends"][name]))
    report["ok"] = all(
        b["status"] in ("agrees", "unavailable") for b in report["backends"].values()
    )

    faster = report["triton_faster_in"] = check.faster_types(report["backends"]["triton"])
    report["saved"] = None
    if args.save and not check.unavailable("triton", device):
        report["saved"] = str(triton_default.save(device, faster))
    show("\n" + _verdict(report, args.save))
    if args.json:
        finite = json.loads(json.dumps(report), parse_constant=lambda _: None)  # JSON has no inf
        print(json.dumps(finite, indent=2))
    return 0 if report["ok"] else 1


def _machine(report: Json) -> str:
    hardware = report["hardware"]
    name = hardware["gpu"] or f"{hardware['processor']}, threads: {hardware['threads']}"
    lines = [
        ("versions", ", ".join(f"{key} {value}" for key, value in report["versions"].items())),
        ("device", f"{report['device']} ({name}), {hardware['system']}"),
        ("default", report["backend"]),
        *(("variable", f"{key}={value}") for key, value in report["environment"].items()),
    ]
    return table((), lines, "<<")


def _backend(name: str, result: Json) -> str:
    if "reason" in result:
        status = "FAILED" if result["status"] == "failed" else result["status"]
        return f"{name}: {status}: {result['reason']}"
    outcomes = result["agreement"]
    if wrong := [outcome for outcome in outcomes if not outcome["agrees"]]:
        rows = [
            [o["case"], o["precision"], o["worst"], f"{o['error']:.1e}", f"{o['limit']:.1e}"]
            for o in wrong
        ]
        header = ["case", "precision", "worst result", "relative error", "limit"]
        title = f"DISAGREES with the plain network in {len(wrong)} of {len(outcomes)} cases"
        return f"{name}: {title}\n{table(header, rows, '<<<>>')}"
    nearest = max(outcome["error"] / outcome["limit"] for outcome in outcomes)
    rows = [
        [
            *(cost["workload"], cost["precision"], row, f"{seconds * 1000:,.1f}"),
            "-" if cost["decides"] else f"{cost['seconds']['torchvision'] / seconds:.2f}",
            "-" if (peak := cost["tensor_bytes"][row]) is None else f"{peak / MIB:,.0f}",
        ]
        for cost in result["costs"]
        for row, seconds in cost["seconds"].items()
    ]
    header = ["training step", "precision", "", "ms", "speed", "peak MiB"]
    return (
        f"{name}: agrees with the plain network in {len(outcomes)} cases; the largest error is "
        f"{nearest:.2f} of its limit\n{table(header, rows, '<<<>>>')}"
    )


def _verdict(report: Json, save: bool) -> str:
    lines = ["Passed." if report["ok"] else "FAILED. Please put this output in a bug report."]
    types = " and ".join(report["triton_faster_in"])
    if report["saved"]:
        default = f"is now the default here for {types}" if types else "is not the default here"
        lines.append(f"Triton {default}, as recorded in {report['saved']}")
    elif save:
        lines.append("Nothing was saved, since Triton does not run on this device.")
    elif types:
        lines.append(f"Triton is exact and faster in {types}. Add --save to make it the default.")
    return "\n".join(lines)
