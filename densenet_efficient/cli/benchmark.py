"""`densenet-efficient benchmark`"""

import argparse
import functools
import json
import math
from pathlib import Path

import torch

from .._device import pick_device
from .._files import write_atomically
from ..benchmark import contenders, report, system
from ..benchmark.compare import Settings, compare_layers, compare_networks
from ..benchmark.deepest import compare_depths
from ..benchmark.runtimes import RUNTIMES
from ..benchmark.workload import PRESETS, Json, Workload
from ..errors import InputError
from ..models.presets import architecture, block_config
from .keys import add_flag
from .outputs import add_overwrite, check_output, is_our_plot

FORMATS = ("channels_last", "contiguous")
PLOT_FORMATS = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag = functools.partial(add_flag, parser)
    presets = (*PRESETS, "layers")
    flag(
        "preset",
        "a network, or the layers of densenet_efficient.nn",
        choices=presets,
        default="bc100",
    )
    flag("depth", "one depth or several, for CIFAR networks", type=int, nargs="+")
    flag("growth_rate", "in place of the preset's", type=int)
    flag("no_bottleneck", "the network without bottlenecks", action="store_true")
    flag("spatial_dims", "3 for volumes", type=int, choices=(1, 2, 3), default=2)
    flag("batch_size", "64 for CIFAR networks and 16 for ImageNet ones", type=int)
    flag("image_size", "32 for CIFAR networks and 224 for ImageNet ones", type=int)
    precisions = ("float32", "bfloat16", "float16")
    flag("precision", "the halves run under autocast", choices=precisions, default="float32")
    flag("device", "cpu, cuda or cuda:N; by default CUDA if there is one")
    flag("eval", "time an eval forward with no gradients", action="store_true")
    flag("inference", "--eval for freeze(), beside onnxruntime and OpenVINO", action="store_true")
    names = ", ".join(contenders.NAMES)
    flag("contenders", f"any of {names}", choices=contenders.NAMES, nargs="+", metavar="NAME")
    flag("rounds", "timed rounds; 0 measures memory only", type=int, default=7)
    flag("memory_format", "best tries both for each", choices=("best", *FORMATS), default="best")
    flag(
        "allocator", "warm has glibc keep freed memory", choices=("warm", "default"), default="warm"
    )
    flag(
        "memory_limit",
        "a contender that asks for more runs out of memory",
        type=float,
        metavar="GIB",
    )
    flag("deepest", "find each one's deepest CIFAR network within this", type=float, metavar="GIB")
    flag("json", "write all results here", type=Path, metavar="FILE")
    flag("plot", "draw memory against depth and time (png, svg, pdf)", type=Path, metavar="FILE")
    add_overwrite(parser)


def run(args: argparse.Namespace) -> int:
    device = _check(args)
    args.eval |= args.inference
    formats = list(FORMATS) if args.memory_format == "best" else [args.memory_format]
    limit = args.memory_limit and int(args.memory_limit * 2**30)
    settings = Settings(args.rounds, formats[: args.spatial_dims], args.allocator, limit)
    workloads = [] if args.preset == "layers" else _workloads(args, str(device))
    machine = system.describe(device, getattr(torch, args.precision))
    print(report.heading(machine), flush=True)

    results: list[Json] = []

    def record(result: Json, text: str) -> None:
        print("\n" + text, flush=True)
        results.append(result)
        if args.json:  # after each result, so that an interrupted sweep keeps what it has
            whole = {"format_version": 1, **machine, "settings": settings._asdict()}
            write_atomically(args.json, json.dumps({**whole, "results": results}, indent=1) + "\n")

    if args.preset == "layers":
        for result in compare_layers(str(device), args.precision, settings):
            record(result, report.table(result, None))
    for workload in workloads:
        usual = contenders.inference_names if args.inference else contenders.default_names
        names = list(dict.fromkeys(args.contenders or usual(workload)))
        if args.deepest:
            result = compare_depths(workload, names, settings, args.deepest)
            record(result, report.deepest_table(result))
        else:
            result = compare_networks(workload, names, settings)
            record(result, report.table(result, machine["hardware"]["fma_peak_flops"]))
    if args.plot:
        subtitle = f"{workloads[0].describe().partition(', ')[2]}\n{report.heading(machine)}"
        write_atomically(args.plot, report.plot(results, subtitle, args.plot.suffix[1:].lower()))
    return 0


def _is_results(path: Path) -> bool:
    content = path.read_bytes()
    return content.startswith(b'{\n "format_version": ') and b'\n "results": [' in content


def _check(args: argparse.Namespace) -> torch.device:
    for name in ("growth_rate", "batch_size", "image_size", "memory_limit", "deepest"):
        if (value := getattr(args, name)) is not None and not 0 < value < math.inf:
            raise InputError(f"--{name} must be positive, not {value}")
    if args.rounds < 0:
        raise InputError(f"--rounds must be 0 or more, not {args.rounds}")
    for name, kind in (("json", _is_results), ("plot", is_our_plot)):
        if path := getattr(args, name):
            check_output(f"--{name}", path, kind, args.overwrite)
    if args.plot and args.plot.suffix.lower() not in PLOT_FORMATS:
        raise InputError(f"--plot must end in one of {', '.join(PLOT_FORMATS)}")

    clashes = ["depth", "no_bottleneck", "deepest"] if args.preset != "bc100" else []
    if args.preset == "layers":
        clashes += ["growth_rate", "batch_size", "image_size", "eval", "contenders", "plot"]
        clashes += ["inference"]
    if args.deepest and (args.inference or RUNTIMES.keys() & (args.contenders or ())):
        raise InputError("--deepest counts torch's tensors, so it cannot take inference runtimes")
    if given := [name for name in clashes if getattr(args, name)]:
        hint = "; `densenet-efficient plan` covers it" if given[0] == "deepest" else ""
        raise InputError(f"--{given[0]} does not apply to --preset {args.preset}{hint}")
    if args.deepest and (args.depth or args.plot):
        raise InputError("--deepest chooses the depths itself, and draws no plot")

    if (device := pick_device(args.device)).type not in ("cpu", "cuda"):
        raise InputError(f"the benchmark measures the CPU or CUDA, not {device}; add --device cpu")
    return device


def _workloads(args: argparse.Namespace, device: str) -> list[Workload]:
    preset, bottleneck = PRESETS[args.preset], not args.no_bottleneck
    growth = args.growth_rate or preset.architecture["growth_rate"]
    batch, size = args.batch_size or preset.batch_size, args.image_size or preset.image_size
    network = preset.architecture | {"spatial_dims": args.spatial_dims}
    base = Workload(network, batch, size, args.precision, device, not args.eval)
    blocks = (block_config(depth, bottleneck) for depth in args.depth or [preset.depth])
    return [base.with_network(architecture(growth, layers, bottleneck)) for layers in blocks]
