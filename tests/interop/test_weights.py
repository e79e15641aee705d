import argparse
import copy
import os
import re
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from densenet_efficient import convert, load_weights
from densenet_efficient.errors import InputError
from tests.interop import networks
from tests.interop.test_tensor_files import Call
from tests.support import images, same, scramble, small, twins


def old_names(state):
    kept = {k: v for k, v in state.items() if "num_batches" not in k}
    return {re.sub(r"(layer\d+\.[a-z]+)([12])", r"\1.\2", k): v for k, v in kept.items()}


def prefixed(prefix):
    return lambda state: {prefix + key: value for key, value in state.items()}


FORMS = {
    "plain": dict,
    "old names": old_names,
    "gpleiss": lambda state: {k.replace("norm5", "norm_final"): v for k, v in state.items()},
    "data parallel": prefixed("module."),
    "compiled": prefixed("_orig_mod."),
    "compiled inside": lambda s: {
        k.replace("features.", "features._orig_mod."): v for k, v in s.items()
    },
    "wrapper": lambda s: {
        "module.scale": torch.ones(1),
        **prefixed("module.densenet121.")(old_names(s)),
    },
    "state_dict": lambda state: {"epoch": 3, "state_dict": prefixed("model.")(state)},
    "model": lambda state: {"model": state, "optimizer": {"state": {}}},
    "timm": lambda state: {"args": argparse.Namespace(lr=0.1), "state_dict": state},
    "any key": lambda state: {"auc": np.float64(0.8), "loss": torch.ones(()), "G": state},
    "a list": lambda state: {"runs": (3, [{0: state}])},
    "chexnet": lambda s: {
        "module.densenet121." + k.replace("classifier.", "classifier.0."): v
        for k, v in old_names(s).items()
    },
    "dropout in the head": lambda s: {
        k.replace("classifier.", "classifier.1."): v for k, v in s.items()
    },
}


def monai_nets():
    try:
        from monai.networks import nets
    except (ImportError, AttributeError) as error:
        pytest.skip(f"MONAI does not import on torch {torch.__version__}: {error}")
    return nets


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("where", ["memory", "file", "legacy file"])
@pytest.mark.filterwarnings("ignore:.* also holds module.scale")
def test_forms(form, where, tmp_path):
    theirs, model = twins()[1], small(small_inputs=False)
    source = FORMS[form](theirs.state_dict())
    if where != "memory":
        torch.save(source, tmp_path / "model.dat", _use_new_zipfile_serialization=where == "file")
        source = str(tmp_path / "model.dat")
    assert load_weights(model, source) is model
    same(model.state_dict(), theirs.state_dict(), 0)


def test_timm_safetensors(tmp_path):
    timm, safetensors = map(pytest.importorskip, ("timm.models.densenet", "safetensors.torch"))
    theirs = timm.DenseNet(3, (2, 3), 5).double().eval()
    safetensors.save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    model, x = small(growth_rate=3, bn_size=4, small_inputs=False).eval(), images()
    same(load_weights(model, tmp_path / "model.safetensors")(x), theirs(x))


@pytest.mark.parametrize("source_is_wrapped", [False, True])
def test_into_a_wrapper(source_is_wrapped):
    theirs, model = nn.ModuleDict({"net": small()}), nn.ModuleDict({"net": small()})
    source = prefixed("module.")((theirs if source_is_wrapped else theirs.net).state_dict())
    same(load_weights(model, source).state_dict(), theirs.state_dict(), 0)


def test_a_wrappers_own_tensors_load_too():
    theirs, model = (nn.ModuleDict({"net": small(), "neck": nn.Linear(2, 2)}) for _ in range(2))
    same(
        load_weights(model, prefixed("module.")(theirs.state_dict())).state_dict(),
        theirs.state_dict(),
        0,
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            lambda: small(block_config=(2, 2)).state_dict(),
            r"missing \(10\): .*denselayer3.norm1.weight",
        ),
        (
            lambda: small(small_inputs=False).state_dict(),
            "not in the model .*features.norm0.weight",
        ),
        (lambda: small(num_classes=7).state_dict(), r"(?s)\(7, 19\), not \(5, 19\).*head=False"),
        (lambda: nn.ModuleList([small(), small()]).state_dict(), "several DenseNets"),
        (lambda: {"epoch": 3}, "no state dict"),
    ],
)
def test_a_partial_match_changes_nothing(source, message):
    model = small()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(InputError, match=message):
        load_weights(model, source())
    same(model.state_dict(), before, 0)


def test_without_the_head():
    theirs, model = small(num_classes=7), small()
    head = copy.deepcopy(model.classifier.state_dict())
    load_weights(model, theirs.state_dict(), head=False)
    same(
        (model.features.state_dict(), model.classifier.state_dict()),
        (theirs.features.state_dict(), head),
        0,
    )


def test_a_file_runs_no_code(tmp_path):
    class Toucher:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"state_dict": Toucher()}, tmp_path / "model.pt")
    with pytest.raises(InputError, match="could run code"):
        load_weights(small(), tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("length", [0, 5, 2000])
def test_a_damaged_file_is_named(tmp_path, length):
    path = tmp_path / "cut.pt"
    torch.save(small().state_dict(), path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match=r"cut\.pt"):
        load_weights(small(), path)


def test_a_trunk_under_another_name():
    theirs, model = small(), nn.ModuleDict({"backbone": small().features})
    own = prefixed("module.backbone.")(theirs.features.state_dict())
    for target, source in ((model, own), (small().features, theirs.state_dict())):
        loaded = load_weights(target, source).state_dict()
        same(list(loaded.values()), list(theirs.features.state_dict().values()), 0)


@pytest.mark.parametrize("dims", [2, 3])
def test_monais_names_in_both_directions(dims):
    nets = monai_nets()
    theirs, back = (scramble(nets.DenseNet(dims, 3, 5, 6, 4, (2, 3), 2)).double() for _ in range(2))
    model, x = small(small_inputs=False, spatial_dims=dims), images(size=(2, 3, *[12] * dims))
    same(load_weights(model, theirs.state_dict()).eval()(x), theirs.eval()(x))
    same(load_weights(back, model.state_dict()).state_dict(), theirs.state_dict(), 0)


def test_heads_in_a_sequential():
    theirs, model, x = small().eval(), small().eval(), images()
    model.classifier = nn.Sequential(model.classifier, nn.Sigmoid())
    same(load_weights(model, theirs.state_dict())(x), theirs(x).sigmoid())

    theirs.classifier = nn.Sequential(theirs.classifier, nn.ReLU(), nn.Linear(5, 5))
    with pytest.raises(InputError, match="Only the classifier differs"):
        load_weights(small(), theirs.state_dict())


@pytest.mark.parametrize(
    "arrange",
    [
        lambda right, other: {"state_dict_ema": other, "state_dict": right},
        lambda right, other: {"best_model": other, "model": right},
        lambda right, other: {"net": other, "model": right},
        lambda right, other: {"run": {"ema": other, "net": right}},
        lambda right, other: {"ema": {"state_dict": other}, "state_dict": right},
        lambda right, other: {"a": right, "b": right},
        lambda right, other: {"model": small(growth_rate=2).state_dict(), "student": right},
        lambda right, other: prefixed("ema.")(other) | right,
        lambda right, other: {"w": prefixed("ema.module.")(other) | prefixed("model.")(right)},
    ],
)
def test_among_several_the_usual_one_that_fits(arrange):
    right = small().state_dict()
    same(load_weights(small(), arrange(right, small().state_dict())).state_dict(), right, 0)


@pytest.mark.parametrize("is_flat", [False, True])
def test_otherwise_they_are_listed_and_one_is_chosen_by_key(is_flat):
    pair = nn.ModuleDict({"teacher": small(), "student": small()})
    source = {"run": pair.state_dict() if is_flat else {k: v.state_dict() for k, v in pair.items()}}
    with pytest.raises(InputError, match=r"under run.teacher, run.student.*key='run.teacher'"):
        load_weights(small(), source)
    for name, theirs in pair.items():
        same(load_weights(small(), source, key=f"run.{name}").state_dict(), theirs.state_dict(), 0)
    with pytest.raises(InputError, match=r"under 'run.stud'.*run.student"):
        load_weights(small(), source, key="run.stud")


@pytest.mark.parametrize("prefix", ["", "module."])
def test_into_a_model_of_several_densenets(prefix):
    theirs, model = (nn.ModuleList([small(), small()]) for _ in range(2))
    load_weights(model, prefixed(prefix)(theirs.state_dict()))
    same(model.state_dict(), theirs.state_dict(), 0)


def test_the_nearest_state_dict_is_the_one_reported():
    source = {"optimizer": {"step": torch.ones(1)}, "G": small(num_classes=7).state_dict()}
    source["itself"] = source
    with pytest.raises(InputError, match=r"(?s)under G,.*Only the classifier"):
        load_weights(small(), source)


def test_a_runs_folder(tmp_path):
    with pytest.raises(InputError, match=r"has no model\.pt"):
        load_weights(small(), tmp_path)
    torch.save(state := small().state_dict(), tmp_path / "model.pt")
    same(load_weights(small(), tmp_path).state_dict(), state, 0)


def test_a_flipped_bit_is_noticed(tmp_path):
    torch.save(state := small().state_dict(), tmp_path / "model.pt")
    content = bytearray((tmp_path / "model.pt").read_bytes())
    content[content.index(state["classifier.weight"].numpy().tobytes())] ^= 1
    (tmp_path / "model.pt").write_bytes(content)
    with pytest.raises(InputError, match="damaged: Bad CRC"):
        load_weights(small(), tmp_path / "model.pt")


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize(
    "arrange",
    [
        lambda model: model,
        lambda model: {"epoch": 3, "net": model, "optimizer": torch.optim.SGD(model.parameters())},
        lambda model: [nn.DataParallel(model)],
        lambda model: torch.compile(model, backend="eager"),
        torch.fx.symbolic_trace,
        lambda model: {"model": small(small_inputs=False), "best": model.state_dict()},
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_whole_pickled_model(tmp_path, arrange, protocol, zipped):
    theirs, path = scramble(twins()[1]), tmp_path / "model.pt"
    theirs.features.pool0.register_buffer("unsaved", torch.ones(1), persistent=False)
    theirs.register_buffer("absent", None)
    theirs.trap = Call(os.mkdir, (str(tmp_path / "made"),))
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    torch.save(arrange(theirs), path, **options)
    with mock.patch.object(nn.Module, "__setstate__", side_effect=AssertionError):
        same(load_weights(small(small_inputs=False), path).state_dict(), theirs.state_dict(), 0)
    assert not (tmp_path / "made").exists()


def test_a_pickled_model_with_tied_or_converted_parts(tmp_path):
    theirs, model = (
        convert(networks.build("nested"), example_inputs=(images(),)),
        networks.build("nested"),
    )
    theirs.again, model.again = theirs[0], copy.deepcopy(model[0])
    torch.save(scramble(theirs), tmp_path / "model.pt")
    same(load_weights(model, tmp_path / "model.pt").state_dict(), theirs.state_dict(), 0)


@pytest.mark.parametrize("is_circular", [False, True])
def test_a_pickled_model_with_no_end_is_refused(tmp_path, is_circular):
    model = nn.Sequential()
    for _ in range(40):
        model = nn.Sequential(model, model)
    if is_circular:
        model[0] = model[1] = model
    torch.save(model, tmp_path / "model.pt")
    with pytest.raises(InputError, match="contains itself, or too many"):
        load_weights(small(), tmp_path / "model.pt")


@pytest.mark.parametrize(
    "arrange",
    [
        lambda net: {"base": net.features, "classifier": net.classifier},
        lambda net: {
            "base": nn.ModuleDict({"features": net.features}),
            "classifier": net.classifier,
        },
        lambda net: {
            "base": net.features,
            "classifier": nn.Sequential(nn.Dropout(), net.classifier),
        },
    ],
)
@pytest.mark.parametrize("prefix", ["", "module."])
@pytest.mark.filterwarnings("error")
def test_a_head_beside_the_trunk(arrange, prefix):
    theirs = small()
    source = prefixed(prefix)(nn.ModuleDict(arrange(theirs)).state_dict())
    same(load_weights(small(), source).state_dict(), theirs.state_dict(), 0)
    for model, head in ((small(num_classes=0), True), (small(num_classes=2), False)):
        load_weights(model, source, head=head)
        same(model.features.state_dict(), theirs.features.state_dict(), 0)


def test_of_two_heads_the_one_that_fits_loads_and_the_other_is_named():
    theirs = nn.ModuleDict({"base": small(), "classifier": small(num_classes=2).classifier})
    for classes, used, left in ((5, "base.", ""), (2, "", "base.")):
        with pytest.warns(UserWarning, match=f"holds {left}classifier.weight, {left}classifier.b"):
            model = load_weights(small(num_classes=classes), theirs.state_dict())
        same(model.classifier.weight, theirs.get_parameter(f"{used}classifier.weight"), 0)


def test_a_head_that_two_trunks_share_is_not_taken():
    pair = nn.ModuleDict({"a": small().features, "b": small().features})
    pair["classifier"] = small().classifier
    with pytest.raises(InputError, match=r"Beside the DenseNet it holds classifier\.weight"):
        load_weights(small(), pair.state_dict(), key="a")


@pytest.mark.parametrize(
    ("prefix", "name"), [("", "op_threshs"), ("", "normalize.mean"), ("net.", "neck.weight")]
)
def test_what_the_network_does_not_use_is_named_and_skipped(prefix, name):
    state = small().state_dict()
    with pytest.warns(UserWarning, match=f"also holds {name}, which") as caught:
        model = load_weights(small(), prefixed(prefix)(state) | {name: torch.ones(5)})
    same(model.state_dict(), state, 0)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("name", ["neck.weight", "neck.running_var", "features.transition1.blur"])
def test_what_may_be_a_layer_of_the_network_is_not_skipped(name):
    with pytest.raises(InputError, match=f"not in the model .*{name}"):
        load_weights(small(), small().state_dict() | {name: torch.ones(5)})
