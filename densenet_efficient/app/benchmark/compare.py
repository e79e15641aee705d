"""Runs contenders in fresh processes: first their losses and memory, then their times."""

import importlib
import math
import statistics
import tempfile
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from tqdm import tqdm

from ...errors import MemoryFallbackWarning, RunError
from ...memory.measure import measure_memory
from . import system
from .contenders import COMPILED, MODULES, PEERS, Contender, network, unavailable
from .layers import DIFFERENT, Timed, layer_cases
from .runtimes import INT8, RUNTIMES
from .worker import in_worker
from .workload import Json, Workload

SHORTEST_ROUND = 0.25  # seconds; a quick step is repeated so that timing noise averages out


class Settings(NamedTuple):
    rounds: int
    formats: list[str]  # the memory formats to time; without timing, only the first is used
    allocator: str
    memory_limit: int | None


class _LayerCase(NamedTuple):
    title: str  # of one of `layer_cases`
    device: str
    precision: str


def compare_networks(workload: Workload, names: Sequence[str], settings: Settings) -> Json:
    # Counting FLOPs also rejects an input that is too small, before any process starts.
    flops = None if workload.model else workload.flops()
    absent = {name: unavailable(name, workload) for name in names}
    try:
        with tempfile.TemporaryDirectory() as scratch:
            peers = {*PEERS, COMPILED, *RUNTIMES} - {INT8}
            rows = _compare(workload._replace(scratch=scratch), absent, peers, settings)
    except RunError as error:
        if not workload.model:
            raise
        raise RunError(
            f"{error}\nThe model's input was {workload.input_size}. It is set by --batch_size, "
            "--in_channels, --image_size, --spatial_dims and --memory_format"
        ) from None
    described = {"title": workload.title, "depth": workload.depth, **workload._asdict()}
    del described["scratch"], described["weights_file"]
    if workload.model:
        shape = {key: workload.architecture.get(key) for key in ("in_channels", "spatial_dims")}
        described |= {"depth": None, "architecture": shape}
    return {"title": workload.describe(), "workload": described, "flops": flops, "rows": rows}


def compare_layers(device: str, precision: str, settings: Settings) -> list[Json]:
    results = []
    for title, steps in layer_cases(torch.device("meta"), torch.float32).items():
        case = _LayerCase(title, device, precision)
        rows = _compare(case, dict.fromkeys(steps), list(steps)[1:], settings)
        results.append({"title": f"{title}, {precision}", "rows": rows})
    return results


def _compare(
    case: Workload | _LayerCase,
    absent: Mapping[str, str | None],
    peers: Collection[str],
    settings: Settings,
) -> list[Json]:
    """A row for each name in `absent`, which gives the reason if that contender cannot run."""
    rows = []
    for name, why in tqdm(absent.items(), "measuring memory", leave=False, disable=None):
        found = {"failure": why} if why else in_worker(name, _memory, case, name, settings)
        rows.append({"name": name, **found})
    ran = {row["name"]: row for row in rows if "failure" not in row}
    exact = [row for name, row in ran.items() if name not in (*DIFFERENT, INT8)]
    check_agreement(exact, case.precision)
    if INT8 in ran and exact:
        error = math.dist(ran[INT8]["logits"], exact[0]["logits"]) / math.hypot(*exact[0]["logits"])
        ran[INT8]["note"] = f"its logits differ from float32's by {error:.1%}"
    if ran and settings.rounds:
        _add_times(case, ran, peers, settings)
    return [{key: x for key, x in row.items() if key != "logits"} for row in rows]


def _add_times(
    case: Workload | _LayerCase,
    rows: Mapping[str, Json],
    peers: Collection[str],
    settings: Settings,
) -> None:
    warm = settings.allocator == "warm"
    with tqdm(desc="timing", bar_format="{desc}", leave=False, disable=None):
        times = in_worker("the times", _times, case, list(rows), settings, warm=warm)
    if "failure" in times:
        for row in rows.values():
            row.setdefault("note", "not timed: the contenders do not fit in memory together")
        return
    fastest = min((times[name]["median_seconds"] for name in peers if name in times), default=None)
    for name, row in rows.items():
        row |= times[name]
        if fastest:
            row["speed_up"] = fastest / row["median_seconds"]
        # Measure memory in the format that was timed.
        if row["memory_format"] in settings.formats[1:]:
            faster = settings._replace(formats=[row["memory_format"]], memory_limit=None)
            row |= in_worker(name, _memory, case, name, faster)


def check_agreement(rows: Sequence[Json], precision: str) -> None:
    """Compare the logits too, since every untrained network's loss is near log(classes)."""
    tolerance = 1e-3 if precision == "float32" else 0.1
    for row in rows:
        first = rows[0]
        ours, theirs = first.get("logits", []), row.get("logits", [])
        close = math.isclose(row["loss"], first["loss"], rel_tol=tolerance)
        if not (close and math.dist(ours, theirs) <= tolerance * math.hypot(*ours)):
            raise RunError(
                f"{row['name']} (loss {row['loss']:.6g}) and {first['name']} (loss "
                f"{first['loss']:.6g}) disagree on the loss or the logits, so nothing was timed"
            )


def _steps(
    case: Workload | _LayerCase, name: str, formats: Sequence[str]
) -> dict[str | None, Timed]:
    """A contender's step in each memory format. Layers and runtimes choose their own."""
    if isinstance(case, _LayerCase):
        cases = layer_cases(torch.device(case.device), getattr(torch, case.precision))
        return {None: cases[case.title][name]}
    tried = [None] if name in RUNTIMES else formats
    return {layout: Contender(name, case, layout == "channels_last") for layout in tried}


def _memory(case: Workload | _LayerCase, name: str, settings: Settings) -> Json:
    """Measure one contender's loss and peak memory."""
    device = torch.device(case.device)
    # Imports come before the baseline. Checkpointing imports the compiler at its first call.
    for module in ("torch._dynamo", MODULES.get(name.partition("-")[0], "torch")):
        importlib.import_module(module)
    if isinstance(case, Workload) and case.model:  # for the imports of the user's function
        network("plain", case)
    system.limit_memory(device, settings.memory_limit)
    system.reset_peak(device)
    baseline = system.process_peak(device)
    with warnings.catch_warnings(record=True) as caught:
        (step,) = _steps(case, name, settings.formats[:1]).values()
        system.reset_peak(device)  # loading weights and converting are no part of a step
        torch.manual_seed(0)  # for dropout in a user's model
        # Process memory gets a separate step, since the profiler that counts tensors takes memory
        # too.
        result: Json = {"loss": step().item()}
    if lost := [str(x.message) for x in caught if x.category is MemoryFallbackWarning]:
        result["note"] = lost[0]
    if name not in RUNTIMES:  # a runtime has no torch tensors, and its process also runs the export
        result["process_bytes"] = system.process_peak(device) - baseline
        result["tensor_bytes"] = measure_memory(step, device)
    if isinstance(step, Contender):
        result["parameter_bytes"] = step.parameter_bytes()
        result["logits"] = step.logits.flatten()[:1000].tolist()
    return result


def _times(case: Workload | _LayerCase, names: Sequence[str], settings: Settings) -> Json:
    """Each contender's seconds per step, in its faster memory format."""
    device = torch.device(case.device)
    system.limit_memory(device, None)
    steps, formats, repeats = {}, {}, {}
    for name in names:
        options = _steps(case, name, settings.formats)
        tries = system.take_turns(options, device, 1)  # warms up
        if len(options) > 1 or max(map(min, tries.values())) < 10 * SHORTEST_ROUND:
            tries = {f: tries[f] + s for f, s in system.take_turns(options, device, 2).items()}
        best = formats[name] = min(tries, key=lambda layout: min(tries[layout]))
        steps[name], repeats[name] = options[best], math.ceil(SHORTEST_ROUND / min(tries[best]))
    # Each runtime has threads of its own, which spin for a while after its last step.
    pause = SHORTEST_ROUND if set(RUNTIMES) & set(names) else 0
    return {
        name: {"memory_format": formats[name], "seconds": s, "median_seconds": statistics.median(s)}
        for name, s in system.take_turns(steps, device, settings.rounds, repeats, pause).items()
    }
