"""The worked example of docs/training.md, and what else its run must do."""

import contextlib
import csv
import io
import json
import re
import shlex
import shutil
import statistics
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from densenet_efficient.app.cli import main, predict
from densenet_efficient.app.training import loop

PAGE = (Path(__file__).parents[2] / "docs" / "training.md").read_text(encoding="utf-8")
EXAMPLE = PAGE.partition("## A study")[2].partition("\n## ")[0]


def read_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """Its folder, and what its commands printed."""
    root, out = tmp_path_factory.mktemp("example"), io.StringIO()
    script, commands = (re.search(rf"```{x}\n(.*?)```", EXAMPLE, re.S)[1] for x in ("python", "sh"))
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(out):
        patch.chdir(root)
        exec(script, {})
        for line in commands.replace("\\\n", "").splitlines():
            assert main(shlex.split(line)[1:]) == 0
    return root, out.getvalue()


@pytest.fixture
def run(example):
    return Path(shutil.copytree(example[0] / "runs/study", "run"))


def test_the_example_learns_and_reports_each_finding(example, run, run_at):
    rows = run_at(run).rows()
    best = max(reversed(rows), key=lambda row: float(row["valid_auroc"]))
    each = [float(best[f"test_auroc_{name}"]) for name in ("nodule", "effusion")]
    assert min(each) > 0.95 and float(best["test_auroc"]) == pytest.approx(statistics.mean(each))
    out = example[1]
    assert f"is epoch {best['epoch']}, the best on validation" in out
    assert re.search(rf"^mean AUROC +{float(best['test_auroc']):.4f}", out, re.M)
    spec = json.loads((run / "model.json").read_text())
    assert spec["classes"] == ["nodule", "effusion"] and spec["multi_label"]
    assert spec["window"][1] > 2000 and spec["architecture"]["in_channels"] == 1
    assert Image.open(run / "roc.png").format == "PNG"


def test_the_examples_heat_map_lies_on_the_nodule(example):
    root = example[0]
    pixels = np.asarray(Image.open(root / "maps/1-nodule.heatmap.png"), float)
    scan = np.asarray(Image.open(root / "study/images/1.png"))
    hottest = np.unravel_index((pixels[..., 0] - pixels[..., 1]).argmax(), pixels.shape[:2])
    nodule = np.argwhere(scan > 2400).mean(0) + np.array([4, 0])  # below the padding
    assert np.abs(np.array(hottest) * 40 / len(pixels) - nodule).max() < 5


def test_predict_and_export_give_the_same_sigmoids(cli, example, run):
    scan = example[0] / "study/images/1.png"
    found = {row["label"]: row for row in read_csv(cli("predict", run, scan, "--csv").out)}
    assert "sigmoid" in cli("export", run, "--format", "pt2").out
    extra = {"model.json": ""}
    program = torch.export.load(run / "model.pt2", extra_files=extra).module()
    low, high = json.loads(extra["model.json"])["window"]
    image = ((np.asarray(Image.open(scan), np.float32) - low) / (high - low)).clip(0, 1)
    logits = program(torch.from_numpy(np.pad(image, ((4, 4), (0, 0))))[None, None])[0]
    expected = [float(found[name]["probability"]) for name in ("nodule", "effusion")]
    assert logits.sigmoid().tolist() == pytest.approx(expected, abs=1e-4)


def test_evaluate_matches_another_tables_findings_by_name(cli, example, run):
    images = example[0] / "study/images"
    Path("new.csv").write_text(f"path,Effusion\n{images}/0.png,0\n{images}/2.png,1\n")
    rows = read_csv(cli("evaluate", run, "--data", "new.csv", "--csv").out)
    assert [list(row.values())[:4] for row in rows] == [
        ["nodule", "0", "0", ""],
        ["effusion", "2", "1", "1.0"],
    ]


def test_the_best_epoch_is_the_one_of_the_best_mean_auroc(cli, example, monkeypatch):
    means = iter([0.6, 0.9, 0.7])
    columns = loop.report.auroc_columns
    monkeypatch.setattr(
        loop.report, "auroc_columns", lambda *a: {**columns(*a), "valid_auroc": next(means)}
    )
    flags = ["--depth", 10, "--image_size", 8, "--n_epochs", 3]
    assert "is epoch 2," in cli("train", "--data", example[0] / "study/labels.csv", *flags).out


def test_several_runs_side_by_side(cli, tiny, run):
    for seed in range(2):
        cli(*tiny, "--n_epochs", 1, "--seed", seed, "--save", f"s{seed}")
    rows = {row["metric"]: row for row in read_csv(cli("evaluate", "s0", "s1", "--csv").out)}
    losses = [float(rows["loss"][name]) for name in ("s0", "s1")]
    assert re.search(f"\nloss +{losses[1]:.4f}", cli("evaluate", "s1", "--plot", "c.svg").out)
    assert float(rows["loss"]["mean"]) == pytest.approx(np.mean(losses))
    assert float(rows["loss"]["std"]) == pytest.approx(np.std(losses, ddof=1))
    assert Path("s0/confusion.png").exists() and b"<svg" in Path("c.svg").read_bytes()
    assert "different classes" in cli("evaluate", "s0", run, status=2).err


def test_heat_maps_of_namesakes_keep_apart(cli, tiny, images):
    cli(*tiny, "--n_epochs", 1, "--save", "a")
    rows = read_csv(
        cli("predict", "a", images / "test", "--top", 2, "--heatmaps", "h", "--csv").out
    )
    assert {Path(row["heatmap"]) for row in rows} == set(Path("h").iterdir()) and len(rows) == 30
    assert len({row["heatmap"] for row in rows}) == 30


def test_a_run_of_the_last_release_predicts_and_resumes_as_it_did(cli, run_at):
    """It read these folders without splits, and at 8 bits. The figures are that release's."""
    with tarfile.open(Path(__file__).with_name("run-of-499f90e.tar.xz")) as archive:
        Path("run").mkdir()
        for member in archive:
            Path("run", member.name).write_bytes(archive.extractfile(member).read())
    for index in range(24):
        folder = Path("scans", "ab"[index % 2], ("train", "test")[index % 3 == 0])
        folder.mkdir(parents=True, exist_ok=True)
        values = (np.arange(96).reshape(8, 12) * 131 + index * 977) % 9000 + index % 2 * 9000
        Image.fromarray(values.astype(np.uint16)).save(folder / f"{index}.png")
    config = Path("run/config.yaml")
    config.write_text(re.sub(r"(?m)^data: .*", "data: scans", config.read_text()))

    outcome = cli("predict", "run", "scans/a/test/0.png", "scans/b/test/3.png", "--csv")
    found = [float(row["probability"]) for row in read_csv(outcome.out)]
    assert found == pytest.approx([0.576573, 0.749254], abs=1e-5)
    assert re.search(r"^loss +0\.3406", cli("evaluate", "run").out, re.M)
    out = cli("train", "--resume", "--save", "run", "--data", "scans").out
    assert "resuming after 2 epochs and 2 steps" in out
    last = run_at("run").rows()[-1]
    losses = float(last["train_loss"]), float(last["valid_loss"])
    assert losses == pytest.approx((0.39738263, 0.31866136), rel=1e-4)


def test_a_flipped_bit_in_the_weights_is_noticed(cli, run):
    content = bytearray((run / "model.pt").read_bytes())
    weight = torch.load(run / "model.pt")["classifier.weight"]
    content[content.index(weight.numpy().tobytes())] ^= 1
    (run / "model.pt").write_bytes(content)
    assert "model.pt is damaged" in cli("evaluate", run, status=2).err


def test_a_heat_maps_name_suits_the_file_system(monkeypatch):
    monkeypatch.setattr("sys.getfilesystemencoding", lambda: "ascii")
    assert predict._free_name("a.b", "../café", set()) == "a_b-_caf_.heatmap.png"


def test_an_ascii_locale_escapes_names(tiny, write_images, monkeypatch):
    write_images(Path("odd"), {"": 6}, colours={"a": 0, "b": 255})
    rows = (f"{path},{'café' if 'a' in path.parts else 'tea'}" for path in Path("odd").glob("*/*"))
    Path("t.csv").write_text("\n".join(["file,label", *rows]), encoding="utf-8")
    out = io.TextIOWrapper(io.BytesIO(), "ascii", "surrogateescape")
    monkeypatch.setattr("sys.stdout", out)
    assert main([*tiny, "--data", "t.csv", "--n_epochs", "1"]) == 0
    assert rb"caf\xe9" in out.buffer.getvalue()


def test_a_test_split_that_was_redrawn_is_not_scored(cli, images, tmp_path):
    def write(turn):
        paths = enumerate(sorted(images.glob("train/*/*.png")))
        rows = (f"{p},{p.parent.name},{'test' if n % 4 == turn else 'train'}" for n, p in paths)
        (tmp_path / "t.csv").write_text("\n".join(["file,label,split", *rows]))

    write(0)
    cli("train", "--data", "t.csv", "--depth", 10, "--n_epochs", 1, "--save", "run")
    before = cli("evaluate", "run").out
    write(1)
    assert cli("evaluate", "run").out == before
    outcome = cli("evaluate", "run", "--data", "t.csv", "--include_trained")
    assert re.search(r"^images +11$", outcome.out, re.M) and "left out" not in outcome.out
