import copy

import pytest
import torch
import torch.nn.functional as F

from densenet_efficient import DenseNet
from densenet_efficient.app.device import pick_device, upload
from densenet_efficient.app.training import learner, summary
from densenet_efficient.app.training.config import Config
from densenet_efficient.app.training.distributed import Group
from densenet_efficient.app.training.objective import Objective

CPU = torch.device("cpu")
FINDINGS = torch.tensor([[1, 0, -1], [0, -1, -1], [0, 1, 0], [0, 1, 1], [-1, -1, -1], [0, 0, 1]])
CLASSES = torch.tensor([0, 0, 0, 1, 1, 2])


def make(labels, device=CPU, **settings):
    torch.manual_seed(0)
    model = DenseNet(4, (1, 1), num_init_features=8, num_classes=3, efficient=False).to(device)
    config = Config(**settings)
    return learner.Learner(config, model, Objective(config, labels, 3, device), Group())


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_steps_equal_a_loop_of_stock_parts(monkeypatch, name, fused):
    """Pieces hold unequal numbers of known labels, and each label must weigh the same."""
    monkeypatch.setattr(learner, "FUSED_ON", ("cpu",) * fused)
    recipe = {"clip_grad_norm": 0.1, "ema": 0.2, "class_weights": True, "weight_decay": 0.1}
    ours = make(FINDINGS, optimizer=name, **recipe)
    assert bool(ours.optimizer.defaults["fused"]) == fused
    model, images = copy.deepcopy(ours.model), torch.randn(6, 3, 8, 8)
    average = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=0.1, nesterov=True)
    if name == "adamw":
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)
    known, positives = FINDINGS >= 0, torch.tensor([4, 1, 0.5]).expand(6, 3)
    for step, decay in enumerate([0.1, 2 / 11, 0.2]):
        ours.step(list(zip(images.split(3), FINDINGS.split(3))), 12, 0.01, (0, step), step)
        logits = torch.cat([model(piece) for piece in images.split(3)])
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(
            logits[known], FINDINGS[known].float(), pos_weight=positives[known]
        ).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        optimizer.step()
        for key, value in model.state_dict().items():
            if value.is_floating_point():
                average[key] = decay * average[key] + (1 - decay) * value
    close = {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(ours.model.state_dict(), model.state_dict(), **close)
    torch.testing.assert_close(ours.result.state_dict(), average, **close)


def test_class_weights_balance_the_classes():
    logits = torch.randn(6, 3)
    loss, _ = Objective(Config(class_weights=True), CLASSES, 3, CPU)(logits, CLASSES)
    each = [F.cross_entropy(logits[c == CLASSES], CLASSES[c == CLASSES]) for c in range(3)]
    torch.testing.assert_close(loss / 6, sum(each) / 3)


@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
@pytest.mark.parametrize("labels", [CLASSES, FINDINGS])
def test_labels_are_mixed_as_the_images_are(kind, labels):
    objective = Objective(Config(**{kind: 5}), labels, 3, CPU)
    plain = F.one_hot(labels).float() if labels.dim() == 1 else labels.float()
    images, before = plain[:, :, None, None].expand(6, 3, 16, 16), torch.get_rng_state()
    mixed, targets = objective.targets(images, labels, seed=1)
    known = (plain >= 0) & (plain.roll(1, 0) >= 0)
    assert torch.equal(~targets.isnan(), known) and not torch.equal(targets[known], plain[known])
    torch.testing.assert_close(mixed.mean((2, 3))[known], targets[known])
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("labels", [CLASSES, FINDINGS])
def test_a_step_reads_nothing_back_from_the_device(labels):
    """The meta device has no values, so any read raises."""
    meta = torch.device("meta")
    recipe = {"mixup": 1, "cutmix": 1, "ema": 0.9, "clip_grad_norm": 1, "class_weights": True}
    ours = make(labels, meta, drop_rate=0.1, label_smoothing=0.1, **recipe)
    pieces = [(torch.empty(6, 3, 8, 8, device=meta), labels.to(meta))] * 2
    assert ours.step(pieces, 12, 0.1, (0, 0), 0).is_meta


def test_auto_takes_the_accelerator_that_torch_finds(monkeypatch):
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: torch.ones(1))
    for found in ("mps", "xpu", None):
        device = found and torch.device(found)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda x=device, **_: x)
        assert pick_device(None).type == (found or "cpu")
        assert pick_device(None, local_rank=1).type == "cpu"


def test_a_copy_to_cuda_is_pinned_and_does_not_block(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: calls.append("pin") or x)
    monkeypatch.setattr(torch.Tensor, "to", lambda _, device, **options: calls.append(options))
    upload(torch.ones(1), torch.device("cuda"))
    assert calls == ["pin", {"non_blocking": True}]


@pytest.mark.parametrize(
    ("folder", "quoted"),
    [
        (r"runs\run-1", r"runs\run-1"),
        (r"C:\My Runs\a&b", r'"C:\My Runs\a&b"'),
        (r"a\%x%", r'"a\\"^%"x"^%""'),
    ],
)
def test_the_resume_command_is_quoted_for_cmd(monkeypatch, folder, quoted):
    with monkeypatch.context() as patch:
        patch.setattr("sys.platform", "win32")
        patch.setattr("sys.argv", ["train_cifar.py"])
        command = summary.resume_command(folder)
    assert command == f"python train_cifar.py --resume --save {quoted}"
