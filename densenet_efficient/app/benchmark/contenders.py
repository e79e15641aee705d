"""The DenseNets that can be measured, all given the same weights and the same batch."""

import importlib.util
import pkgutil
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._trees import tensors_in
from ...conversion.convert import convert
from ...errors import InputError, reading
from ...frozen.freeze import freeze
from ...kernels.selection import BACKENDS, use_backend
from ...models.densenet import DenseNet
from ...models.presets import Architecture
from ...routes.forcing import use_route
from ...weights.load import load_adapted, load_weights
from ..device import autocast, memory_format
from . import runtimes
from .runtimes import INT8, RUNTIMES
from .workload import Workload

OURS = ("efficient", "efficient-recompute", "efficient-torch")
PEERS = ("torchvision", "torchvision-checkpoint", "timm", "timm-checkpoint", "monai", "plain")
COMPILED = "torchvision-compile"
FROZEN = "efficient-frozen"
_OWN = ("efficient", "plain")  # prefixes of the contenders that need no other library
NAMES = (*OURS, *PEERS, COMPILED, FROZEN, *RUNTIMES)
MODULES = {
    "torchvision": "torchvision.models",
    "timm": "timm.models.densenet",
    "monai": "monai.networks.nets.densenet",
}


def unavailable(name: str, workload: Workload) -> str | None:
    """Why this contender cannot run this workload, if it cannot."""
    library, architecture = name.partition("-")[0], workload.architecture
    if name in (FROZEN, *RUNTIMES) and workload.training:
        return "it does not train; add --inference"
    if name in (FROZEN, *RUNTIMES) and (workload.device, workload.precision) != ("cpu", "float32"):
        return "it is measured only in float32 on the CPU"
    needs = [library, *["onnx", "onnxscript"] * (name in RUNTIMES), *["nncf"] * (name == INT8)]
    for package in needs if library not in _OWN else ():
        if importlib.util.find_spec(package) is None:
            return f"{package} is not installed"
    if library in (*_OWN, *RUNTIMES):
        return None
    if workload.model:
        return f"{library} cannot build the network of --model"
    if not architecture["bottleneck"]:
        return f"{library} has only bottleneck networks"
    if (architecture.get("bn_size", 4), architecture.get("compression", 0.5)) != (4, 0.5):
        return f"{library} is measured only with bn_size 4 and compression 0.5"
    if name not in ("monai", "torchvision-checkpoint") and architecture["spatial_dims"] != 2:
        return f"{library} has only 2D networks"
    try:
        importlib.import_module(library)
    except (ImportError, AttributeError) as error:  # as MONAI 1.6 does on torch 2.16
        return f"{library} does not import on this torch ({error})"
    return None


def default_names(workload: Workload) -> list[str]:
    """This package's contenders and the installed peers, without those that would repeat a row."""
    images = workload.architecture["spatial_dims"] == 2
    wanted = [name for name in PEERS if name != "plain" and (name == "monai") != images]
    peers = [name for name in wanted if not unavailable(name, workload)] or ["plain"]
    names = [*OURS[: 1 + workload.architecture["bottleneck"]], *peers]
    return names if workload.training else [name for name in names if "-" not in name]


def inference_names(workload: Workload) -> list[str]:
    """The contenders for --inference. A runtime that is not installed gets a row that says so."""
    return [FROZEN, *default_names(workload)[:2], *RUNTIMES]


class Contender:
    """A network and its batch. A call runs a step, clears the gradients and returns the loss."""

    def __init__(self, name: str, workload: Workload, channels_last: bool = True) -> None:
        """A `name` that ends in a backend, such as "efficient-torch", forces that backend."""
        self.workload, self.backend = workload, name.rpartition("-")[2]
        # A user's model may be efficient already.
        self.forces_plain = name == "plain" and bool(workload.model)
        self.model = network(name, workload).to(workload.device).train(workload.training)
        generator, classes = torch.Generator().manual_seed(0), workload.architecture["num_classes"]
        self.images = workload.images(generator).to(workload.device)
        labels = torch.randint(classes, (workload.batch_size,), generator=generator)
        self.labels = labels.to(workload.device)
        if channels_last:
            layout = memory_format(self.images.device, self.images.dim())
            self.model.to(memory_format=layout)
            self.images = self.images.contiguous(memory_format=layout)
        if workload.model and name.startswith("efficient"):
            _convert(self.model, self.images[:2], "recompute" in name)
        self.forward: Callable[[Tensor], Tensor] = self.model
        if name == COMPILED:
            self.forward = torch.compile(self.model)
        elif name == FROZEN:
            self.forward = freeze(self.model)
        elif name in RUNTIMES:
            self.forward = runtimes.load(name, self.model, self.images, Path(workload.scratch))

    def __call__(self) -> Tensor:
        workload = self.workload
        with (
            use_backend(self.backend) if self.backend in BACKENDS else nullcontext(),
            use_route("plain") if self.forces_plain else nullcontext(),
            torch.set_grad_enabled(workload.training),
            autocast(self.images.device, workload.precision),
        ):
            logits = self.forward(self.images)
            if workload.model:  # a user's model may return feature maps, or several tensors
                logits, *others = [x for x in tensors_in(logits) if x.is_floating_point()]
                loss = torch.stack([x.float().square().mean() for x in (logits, *others)]).sum()
            else:
                loss = F.cross_entropy(logits.float(), self.labels)
        self.logits = logits.detach()
        if workload.training:
            loss.backward()
            self.model.zero_grad()
        return loss.detach()

    def parameter_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.model.parameters())


def _convert(model: nn.Module, images: Tensor, recompute: bool) -> None:
    """`convert` runs the plain network, which may not fit at full size, so it gets small images."""
    side = min(images.size(-1), 64 if images.dim() == 5 else 128)
    try:
        convert(
            model, example_inputs=(F.interpolate(images, side),), recompute_bottleneck=recompute
        )
    except Exception:  # a network may accept only one size; any other error is raised again
        convert(model, example_inputs=(images,), recompute_bottleneck=recompute)


@torch.random.fork_rng(devices=[])
def network(name: str, workload: Workload) -> nn.Module:
    """Build a contender's network with the workload's weights. A user's model is not converted."""
    if workload.model is None:
        return build(name, workload.architecture, workload.weights_file)
    torch.default_generator.manual_seed(0)
    with reading(f"--model {workload.model}", "must be package.module:function: {!r}"):
        function = pkgutil.resolve_name(workload.model)
    with reading(
        f"--model {workload.model}", "must be a function that runs with no arguments: {!r}"
    ):
        model = function()
    if not isinstance(model, nn.Module):
        raise InputError(f"--model {workload.model} returns {type(model).__name__}, not a Module")
    return load_weights(model, workload.weights_file) if workload.weights_file else model


@torch.random.fork_rng(devices=[])
def build(name: str, arguments: Architecture, weights: str | None = None) -> nn.Module:
    library, *options = name.split("-")
    torch.default_generator.manual_seed(0)
    ours = DenseNet(
        **arguments, efficient=library == "efficient", recompute_bottleneck="recompute" in options
    )
    if weights:
        load_adapted(ours, weights)
    if library in (*_OWN, *RUNTIMES):
        return ours

    peer = _empty_peer(library, arguments, "checkpoint" in options)
    if library == "torchvision" and arguments.get("spatial_dims", 2) != 2:
        return _with_blocks_of(peer, ours)
    features = peer.get_submodule("features")
    features.conv0 = ours.features.conv0
    if not hasattr(ours.features, "pool0"):
        for child in ("norm0", "relu0", "pool0"):
            if hasattr(features, child):
                delattr(features, child)
    # MONAI has other names, but every library keeps its tensors in the same order.
    tensors = dict(zip(peer.state_dict(), ours.state_dict().values(), strict=True))
    peer.load_state_dict(tensors, assign=True)
    return peer


def _empty_peer(library: str, arguments: Architecture, checkpoint: bool) -> nn.Module:
    """Build a peer on the meta device, so that its process holds the weights only once."""
    growth, blocks = arguments["growth_rate"], tuple(arguments["block_config"])
    stem, classes = arguments["num_init_features"], arguments["num_classes"]
    kind = pkgutil.resolve_name(f"{MODULES[library]}:DenseNet")
    with torch.device("meta"):
        if library == "torchvision":
            return kind(growth, blocks, stem, 4, 0, classes, checkpoint)
        if library == "timm":
            return kind(growth, blocks, classes, memory_efficient=checkpoint)
        return kind(arguments["spatial_dims"], 3, classes, stem, growth, blocks)


def _with_blocks_of(peer: nn.Module, ours: DenseNet) -> DenseNet:
    """Put our norms and convolutions into torchvision's blocks, which then also run in 1D or 3D."""
    for name, block in peer.get_submodule("features").named_children():
        if name.startswith("denseblock"):
            for path, module in ours.features.get_submodule(name).named_modules():
                if "norm" in path or "conv" in path:
                    block.set_submodule(path, module)
            ours.features.add_module(name, block)
    return ours
