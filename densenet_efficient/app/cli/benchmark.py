"""`densenet-efficient benchmark`"""

import argparse
import functools
import itertools
import json
import math
import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import torch

from ..._files import write_atomically
from ..._text import printable
from ...errors import InputError
from ...models.presets import architecture, block_config
from ...weights.sources import existing
from ..benchmark import contenders, plots, report, system
from ..benchmark.compare import Settings, compare_layers, compare_networks
from ..benchmark.counts import compare_counts
from ..benchmark.deepest import compare_depths
from ..benchmark.runtimes import RUNTIMES
from ..benchmark.workload import PRESETS, Json, Preprocessing, Workload
from ..device import pick_device
from ..training.config import Config
from ..training.fine_tuning import Start
from .keys import add_flag
from .outputs import add_csv, add_overwrite, check_output, is_our_plot, table_kind, write_csv

FORMATS = ("channels_last", "contiguous")
PLOT_FORMATS = (".png", ".svg", ".pdf")
# The flags are grouped by what they set, so that a mode can refuse those that it would ignore.
_NETWORK = ("depth", "growth_rate", "no_bottleneck", "deepest")
_INPUT = ("data", "batch_size", "image_size", "in_channels", "spatial_dims")
_STEP = (*_INPUT, "model", "weights", "eval", "inference", "contenders")
_METHOD = ("device", "rounds", "memory_format", "allocator", "memory_limit")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag = functools.partial(add_flag, parser)
    sweep = functools.partial(flag, type=int, nargs="+", metavar="N")
    presets = (*PRESETS, "layers")
    flag(
        "preset",
        "a network (default: bc100), or the layers of densenet_efficient.nn",
        choices=presets,
    )
    flag("model", "measure your own network, unmodified and converted", metavar="MODULE:FUNCTION")
    flag("weights", "weights as for train, which also set the network (default: random weights)")
    flag("data", "a folder of images; by default the input is noise", metavar="DIR")
    sweep("depth", "one depth or several, for CIFAR networks")
    sweep("growth_rate", "one growth rate or several, in place of the preset's")
    flag("no_bottleneck", "build the network without bottlenecks", action="store_true")
    flag(
        "spatial_dims", "spatial dimensions; 3 for volumes", type=int, choices=(1, 2, 3), default=2
    )
    flag("in_channels", "input channels (default: 3, or as in --weights)", type=int, metavar="N")
    sweep("batch_size", "one size or several (default: 64 for CIFAR networks, 16 for others)")
    sweep("image_size", "one size or several (default: 32 for CIFAR networks, 224 for others)")
    precisions = ("float32", "bfloat16", "float16")
    flag("precision", "16-bit dtypes use autocast", choices=precisions, default="float32")
    flag("device", "cpu, cuda or cuda:N; by default CUDA if there is one")
    flag("eval", "time a forward pass in eval mode, without gradients", action="store_true")
    flag(
        "inference",
        "like --eval, comparing freeze() with onnxruntime and OpenVINO",
        action="store_true",
    )
    names = ", ".join(contenders.NAMES)
    flag("contenders", f"any of {names}", choices=contenders.NAMES, nargs="+", metavar="NAME")
    flag("rounds", "timed rounds; 0 measures memory only", type=int, default=7)
    flag(
        "memory_format",
        "best times each contender in its faster format",
        choices=("best", *FORMATS),
        default="best",
    )
    flag(
        "allocator",
        "warm makes glibc keep freed memory",
        choices=("warm", "default"),
        default="warm",
    )
    flag(
        "memory_limit",
        "a contender that allocates more than this is reported as out of memory",
        type=float,
        metavar="GIB",
    )
    flag(
        "deepest",
        "find each contender's deepest CIFAR network that fits in this much memory",
        type=float,
        metavar="GIB",
    )
    flag(
        "counts", "count GPU kernel launches and memory traffic; needs no GPU", action="store_true"
    )
    flag("recompute_bottleneck", "with --counts, recompute the bottlenecks", action="store_true")
    flag("host_time", "with --counts, also time the host overhead of a step", action="store_true")
    flag("json", "write all results to this file", type=Path, metavar="FILE")
    add_csv(parser, "a row for each contender and result")
    flag("plot", "draw memory and speed (png, svg, pdf)", type=Path, metavar="FILE")
    flag("from_json", "show saved results instead of measuring", type=Path, metavar="FILE")
    add_overwrite(parser)
    parser.set_defaults(default_of=parser.get_default)


def run(args: argparse.Namespace) -> int:
    _check_flags(args)
    _check_outputs(args)
    if args.from_json:
        saved = report.read(args.from_json)
        results, saved["results"] = saved["results"], []
    else:
        device = pick_device("cpu" if args.counts else args.device, for_workers=True)
        if device.type not in ("cpu", "cuda"):
            raise InputError(
                f"the benchmark measures the CPU or CUDA, not {device}; add --device cpu"
            )
        formats = list(FORMATS) if args.memory_format == "best" else [args.memory_format]
        limit = args.memory_limit and int(args.memory_limit * 2**30)
        settings = Settings(args.rounds, formats[: args.spatial_dims], args.allocator, limit)
        results = _measure(args, _workloads(args, str(device)), str(device), settings)
        machine = system.describe(device, getattr(torch, args.precision))
        saved = {"format_version": report.FORMAT_VERSION, **machine}
        saved |= {"settings": settings._asdict(), "results": []}

    tables = sys.stderr if args.csv == "-" else sys.stdout
    print(printable(report.heading(saved)), file=tables, flush=True)
    for result in results:
        print("\n" + report.table(result, saved), file=tables, flush=True)
        saved["results"].append(result)
        # Write after each result, so that an interrupted sweep keeps its results so far.
        if args.json:
            write_atomically(args.json, json.dumps(saved, indent=1) + "\n")
        if args.csv not in (None, "-"):
            write_csv(args.csv, *report.flat(saved))
    if args.csv == "-":
        write_csv(args.csv, *report.flat(saved))
    if args.plot:
        with report.blaming(args.from_json) if args.from_json else nullcontext():
            picture = plots.plot(saved, args.plot.suffix[1:].lower())
        write_atomically(args.plot, picture)
    return 0


def _measure(
    args: argparse.Namespace, workloads: list[Workload], device: str, settings: Settings
) -> Iterator[Json]:
    if args.preset == "layers":
        yield from compare_layers(device, args.precision, settings)
        return
    usual = contenders.inference_names if args.inference else contenders.default_names
    for workload in workloads:
        names = list(dict.fromkeys(args.contenders or usual(workload)))
        if args.counts:
            yield compare_counts(workload, args.recompute_bottleneck, args.host_time)
        elif args.deepest:
            yield compare_depths(workload, names, settings, args.deepest)
        else:
            yield compare_networks(workload, names, settings)


def _check_flags(args: argparse.Namespace) -> None:
    for name in (*plots.AXES, "in_channels", "memory_limit", "deepest"):
        given = getattr(args, name)
        for value in given if isinstance(given, list) else [given]:
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"--{name} must be positive, not {value}")
    if args.rounds < 0:
        raise InputError(f"--rounds must be 0 or more, not {args.rounds}")

    def refuse(mode: str, *names: str) -> None:
        for name in names:
            if getattr(args, name) != args.default_of(name):
                hint = "; `densenet-efficient plan` covers it" if name == "deepest" else ""
                raise InputError(f"--{name} does not apply to {mode}{hint}")

    if args.from_json:
        refuse("--from_json", "preset", *_NETWORK, *_STEP, *_METHOD, "precision", "counts", "json")
    if args.counts:
        refuse("--counts", *_METHOD, "model", "weights", "data", "contenders", "eval", "inference")
        refuse("--counts", "no_bottleneck", "spatial_dims", "deepest", "plot")
    else:
        refuse("a benchmark without --counts", "recompute_bottleneck", "host_time")
    if args.preset == "layers":
        refuse("--preset layers", *_NETWORK, *_STEP, "counts", "plot")
    elif args.preset not in (None, "bc100"):
        refuse(f"--preset {args.preset}", "depth", "no_bottleneck", "deepest")
    if args.model or args.weights:
        refuse(f"--{'model' if args.model else 'weights'}, which sets the network", *_NETWORK)
    if args.deepest:
        refuse("--deepest", "depth", "plot", "inference")
        if set(RUNTIMES) & set(args.contenders or ()):
            raise InputError(
                "--deepest counts torch's tensors, so it cannot take inference runtimes"
            )
    if args.data and not os.path.isdir(args.data):
        raise InputError(f"--data {args.data} must be a folder of images")


def _check_outputs(args: argparse.Namespace) -> None:
    kinds = {"json": _is_results, "csv": table_kind("case,.*contender.*"), "plot": is_our_plot}
    paths = {name: Path(x) for name in kinds if (x := getattr(args, name)) not in (None, "-")}
    inputs = [name for name in (args.from_json, args.weights) if name]
    for name, path in paths.items():
        check_output(f"--{name}", path, kinds[name], args.overwrite, inputs)
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise InputError("--json, --csv and --plot must name different files")
    if args.plot:
        if args.plot.suffix.lower() not in PLOT_FORMATS:
            raise InputError(f"--plot must end in one of {', '.join(PLOT_FORMATS)}")
        plots.axis_of(lambda name: len(set(getattr(args, name) or ())) > 1)


def _is_results(path: Path) -> bool:
    content = path.read_bytes()
    return content.startswith(b'{\n "format_version": ') and b'\n "results": [' in content


def _workloads(args: argparse.Namespace, device: str) -> list[Workload]:
    """A workload for each combination of the flags' values, the smallest first."""
    base = PRESETS[
        args.preset if args.preset in PRESETS else "densenet121" if args.model else "bc100"
    ]
    base = _with_weights(base, args) if args.weights else base
    channels = args.in_channels or base.input_size[1]
    base = base.with_network({"spatial_dims": args.spatial_dims, "in_channels": channels})
    base = base._replace(precision=args.precision, device=device, model=args.model, data=args.data)
    base = base._replace(training=not (args.eval or args.inference))
    if args.data and (args.spatial_dims != 2 or channels not in (1, 3)):
        raise InputError("--data reads 2D images, with 1 or 3 channels")
    if args.model:
        sys.path.append(os.getcwd())  # an installed command does not look there for modules

    workloads, bottleneck = [], not args.no_bottleneck
    usual = base.depth, base.architecture["growth_rate"], base.batch_size, base.image_size
    values = (sorted(set(getattr(args, name) or [x])) for name, x in zip(plots.AXES, usual))
    for depth, growth, batch, size in itertools.product(*values):
        network = (
            {}
            if args.weights
            else architecture(growth, block_config(depth, bottleneck), bottleneck)
        )
        workloads.append(base.with_network(network)._replace(batch_size=batch, image_size=size))
    # Bad input is refused now, and not in the middle of a sweep.
    if args.model or args.weights:
        first, second = (contenders.network("plain", workloads[0]) for _ in range(2))
        if set(first.parameters()) & set(second.parameters()):  # converting one would change both
            raise InputError(f"--model {args.model} must build a new network at each call")
    if args.data:
        workloads[-1].images()
    return workloads


def _with_weights(preset: Workload, args: argparse.Namespace) -> Workload:
    """Apply `--weights`: their preprocessing and, unless a flag names a network, their network."""
    if args.model:
        file = existing(args.weights, lambda: args.preset or "densenet121")
        return preset._replace(weights=args.weights, weights_file=str(file))
    start = Start.of({"weights": args.weights, **({"depth": preset.depth} if args.preset else {})})
    keys = start.settings
    if not args.preset:
        preset = PRESETS["bc100" if keys["small_inputs"] else "densenet121"]
        classes = len(start.classes or ()) or preset.architecture["num_classes"]
        preset = preset.with_network(Config(**keys).architecture(classes, keys["in_channels"] or 3))
    given = {key: keys[key] for key in Preprocessing._fields if keys.get(key)}
    return preset._replace(
        image_size=keys.get("image_size") or preset.image_size,
        weights=args.weights,
        weights_file=str(start.file),
        preprocessing=Preprocessing(**given),
    )
