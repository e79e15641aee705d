"""The DenseNets that can be measured, all given the same weights and the same batch."""

import importlib.util
from collections.abc import Callable
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._device import autocast, memory_format
from ..frozen.freeze import freeze
from ..kernels.selection import BACKENDS, use_backend
from ..models.densenet import DenseNet
from ..models.presets import Architecture
from . import runtimes
from .runtimes import RUNTIMES
from .workload import Workload

OURS = ("efficient", "efficient-recompute", "efficient-torch")
PEERS = ("torchvision", "torchvision-checkpoint", "timm", "timm-checkpoint", "monai", "plain")
COMPILED = "torchvision-compile"
FROZEN = "efficient-frozen"
_OWN = ("efficient", "plain")  # the first words of those that need no other library
NAMES = (*OURS, *PEERS, COMPILED, FROZEN, *RUNTIMES)


def unavailable(name: str, workload: Workload) -> str | None:
    """Why this contender cannot run this workload, if it cannot."""
    library, architecture = name.partition("-")[0], workload.architecture
    if name in (FROZEN, *RUNTIMES) and workload.training:
        return "it does not train; add --inference"
    if name in (FROZEN, *RUNTIMES) and (workload.device, workload.precision) != ("cpu", "float32"):
        return "it is measured only in float32 on the CPU"
    needs = (name, "onnx", "onnxscript") if name in RUNTIMES else (library,)
    for package in needs if library not in _OWN else ():
        if importlib.util.find_spec(package) is None:
            return f"{package} is not installed"
    if library in (*_OWN, *RUNTIMES):
        return None
    if not architecture["bottleneck"]:
        return f"{library} has only bottleneck networks"
    if name not in ("monai", "torchvision-checkpoint") and architecture["spatial_dims"] != 2:
        return f"{library} has only 2D networks"
    try:
        importlib.import_module(library)
    except (ImportError, AttributeError) as error:  # as MONAI 1.6 does on torch 2.16
        return f"{library} does not import on this torch ({error})"
    return None


def default_names(workload: Workload) -> list[str]:
    """Ours and the installed peers, less those that would repeat another's row."""
    images = workload.architecture["spatial_dims"] == 2
    wanted = [name for name in PEERS if name != "plain" and (name == "monai") != images]
    peers = [name for name in wanted if not unavailable(name, workload)] or ["plain"]
    names = [*OURS[: 1 + workload.architecture["bottleneck"]], *peers]
    return names if workload.training else [name for name in names if "-" not in name]


def inference_names(workload: Workload) -> list[str]:
    """Those for --inference. A runtime that is not installed gets a row that says so."""
    return [FROZEN, *default_names(workload)[:2], *RUNTIMES]


class Contender:
    """A network with its batch. A call makes a step, returns the loss and leaves no gradient."""

    def __init__(self, name: str, workload: Workload, channels_last: bool = True) -> None:
        """A `name` that ends in a backend's, as "efficient-torch" does, forces that backend."""
        self.workload, self.backend = workload, name.rpartition("-")[2]
        self.model = build(name, workload.architecture).to(workload.device).train(workload.training)
        generator, classes = torch.Generator().manual_seed(0), workload.architecture["num_classes"]
        self.images = torch.randn(workload.input_size, generator=generator).to(workload.device)
        labels = torch.randint(classes, (workload.batch_size,), generator=generator)
        self.labels = labels.to(workload.device)
        if channels_last:
            layout = memory_format(self.images.device, self.images.dim())
            self.model.to(memory_format=layout)
            self.images = self.images.contiguous(memory_format=layout)
        self.forward: Callable[[Tensor], Tensor] = self.model
        if name == COMPILED:
            self.forward = torch.compile(self.model)
        elif name == FROZEN:
            self.forward = freeze(self.model)
        elif name in RUNTIMES:
            self.forward = runtimes.load(name, workload)

    def __call__(self) -> Tensor:
        workload = self.workload
        with (
            use_backend(self.backend) if self.backend in BACKENDS else nullcontext(),
            torch.set_grad_enabled(workload.training),
            autocast(self.images.device, workload.precision),
        ):
            logits = self.forward(self.images)
            loss = F.cross_entropy(logits.float(), self.labels)
        self.logits = logits.detach()
        if workload.training:
            loss.backward()
            self.model.zero_grad()
        return loss.detach()

    def parameter_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.model.parameters())


@torch.random.fork_rng(devices=[])
def build(name: str, arguments: Architecture) -> nn.Module:
    library, *options = name.split("-")
    torch.default_generator.manual_seed(0)
    ours = DenseNet(
        **arguments, efficient=library == "efficient", recompute_bottleneck="recompute" in options
    )
    if library in (*_OWN, *RUNTIMES):
        return ours

    growth, blocks = arguments["growth_rate"], tuple(arguments["block_config"])
    stem, classes = arguments["num_init_features"], arguments["num_classes"]
    if library == "torchvision":
        from torchvision.models import DenseNet as Torchvision

        peer = Torchvision(growth, blocks, stem, 4, 0, classes, "checkpoint" in options)
        if arguments.get("spatial_dims", 2) != 2:
            return _with_blocks_of(peer, ours)
    elif library == "timm":
        from timm.models.densenet import DenseNet as Timm

        peer = Timm(growth, blocks, classes, memory_efficient="checkpoint" in options)
    else:
        from monai.networks.nets.densenet import DenseNet as Monai

        peer = Monai(arguments["spatial_dims"], 3, classes, stem, growth, blocks)
    peer.features.conv0 = ours.features.conv0
    if not hasattr(ours.features, "pool0"):
        for child in ("norm0", "relu0", "pool0"):
            if hasattr(peer.features, child):
                delattr(peer.features, child)
    # MONAI has other names, but every library keeps its tensors in the same order.
    peer.load_state_dict(dict(zip(peer.state_dict(), ours.state_dict().values(), strict=True)))
    return peer


def _with_blocks_of(peer: nn.Module, ours: DenseNet) -> DenseNet:
    """torchvision's blocks around our norms and convolutions, which may have any dimensions."""
    for name, block in peer.get_submodule("features").named_children():
        if name.startswith("denseblock"):
            for path, module in ours.features.get_submodule(name).named_modules():
                if "norm" in path or "conv" in path:
                    block.set_submodule(path, module)
            ours.features.add_module(name, block)
    return ours
