import csv
import io
import json
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from densenet_efficient import DenseNet
from densenet_efficient.app.cli import main
from densenet_efficient.kernels.native import abi
from tests.support import needs_native

CLASSES = ["blue", "green", "red"]


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    assert main([*tiny, "--n_epochs", "4", "--schedule", "cosine", "--save", str(folder)]) == 0
    return folder


@pytest.fixture
def run(trained):
    """A moved copy, without its checkpoints."""
    return Path(shutil.copytree(trained, "run", ignore=shutil.ignore_patterns("checkpoint*")))


@pytest.fixture(scope="module")
def reference(trained, images):
    """The test images' paths, pixels from 0 to 1, and logits computed without the trainer."""
    spec = json.loads((trained / "model.json").read_text())
    model = DenseNet(**spec["architecture"], efficient=False).eval()
    model.load_state_dict(torch.load(trained / "model.pt", weights_only=True))
    paths = sorted((images / "test").glob("*/*.png"))
    x = torch.from_numpy(np.stack([Image.open(path) for path in paths])) / 255
    with torch.no_grad():
        normalised = (x - torch.tensor(spec["mean"])) / torch.tensor(spec["std"])
        logits = model(normalised.permute(0, 3, 1, 2))
    return paths, x.permute(0, 3, 1, 2).contiguous(), logits


def read_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


@needs_native
def test_evaluate_and_predict_run_frozen(cli, run, reference):
    for command in (["evaluate", run], ["predict", run, reference[0][0]]):
        with mock.patch.object(abi, "call", wraps=abi.call) as call:
            assert main([*map(str, command), "--device", "cpu"]) == 0
        assert {one.args[1] for one in call.call_args_list} == {"de_run_frozen"}


def test_evaluate_needs_only_the_folder(cli, run, reference):
    loss = torch.nn.functional.cross_entropy(reference[2], torch.arange(15) // 5)
    out = cli("evaluate", run).out
    assert float(re.search(r"^loss +(\S+)", out, re.M)[1]) == pytest.approx(loss.item(), abs=1e-4)
    assert re.search(r"^error +0.00% .*\ntop-5 error +0.00%", out, re.M)
    assert re.search(r"^green +5 +0 +0.00%", out, re.M)


def test_evaluate_matches_classes_by_name(cli, run, images):
    shutil.copytree(images / "test/red", "other/red")
    shutil.copy(images / "test/blue/0.png", "other/red/really-blue.png")
    rows = read_csv(cli("evaluate", run, "--data", "other", "--csv").out)
    assert [(r["class"], r["images"], r["wrong"]) for r in rows] == [
        ("blue", "0", "0"),
        ("green", "0", "0"),
        ("red", "6", "1"),
    ]
    shutil.copytree("other/red", "other/pink")
    assert "lacks: pink" in cli("evaluate", run, "--data", "other", status=2).err


def test_evaluate_falls_back_to_the_validation_split(cli, tiny, images, run_at):
    cli(*tiny, "--data", images / "train", "--n_epochs", 1, "--save", "a")
    out = cli("evaluate", "a").out
    assert "validation images" in out
    assert f"{float(run_at('a').rows()[0]['valid_loss']):.4f}" in out


def test_evaluate_keeps_to_the_manifest_and_refuses_changed_images(cli, tiny, images):
    shutil.copytree(images / "train", "photos")
    cli(*tiny, "--data", "photos", "--n_epochs", 1, "--save", "a")
    before = cli("evaluate", "a", "--predictions", "-").out
    shutil.copy(images / "test/blue/0.png", "photos/blue/new.png")
    for path in Path("a").glob("checkpoint*"):
        path.unlink()
    assert cli("evaluate", "a", "--predictions", "-").out == before
    shutil.copy(images / "test/blue/0.png", changed := read_csv(before)[0]["file"])
    assert f"changed since the run began: {changed}" in cli("evaluate", "a", status=2).err


def test_evaluate_leaves_out_what_the_run_trained_on(cli, run, images):
    assert re.search(
        r"^images +6\nleft out +36", cli("evaluate", run, "--data", images / "train").out, re.M
    )
    out = cli("evaluate", run, "--data", images / "train", "--include_trained").out
    assert re.search(r"^images +42$", out, re.M)


def test_evaluate_keeps_the_runs_split_column_if_the_table_has_it(cli, tiny, images):
    paths = sorted(images.glob("train/*/*.png"))[:8]
    splits = ["train,test"] * 2 + ["test,train"] * 6
    rows = [f"{path},{'ab'[n % 2]},{splits[n]}" for n, path in enumerate(paths)]
    Path("a.csv").write_text("\n".join(["file,label,split,ours", *rows]))
    Path("b.csv").write_text("\n".join(["file,label,split,theirs", *rows]))
    recipe = [*tiny, "--valid_size", 0, "--n_epochs", 1]
    cli(*recipe, "--data", "a.csv", "--split_column", "ours", "--save", "a")
    for name, count in {"a.csv": 2, "b.csv": 6}.items():
        rows = read_csv(cli("evaluate", "a", "--data", name, "--csv", "--include_trained").out)
        assert sum(int(row["images"]) for row in rows) == count


def test_evaluate_downloads_nothing_into_an_empty_folder(cli, run):
    Path("new").mkdir()
    assert "--data new is empty" in cli("evaluate", run, "--data", "new", status=2).err


def test_predict_gives_the_models_probabilities(cli, run, images, reference):
    paths, _, logits = reference
    cli("predict", run, images / "test", "--top", 9, "--batch-size", 4, "--csv", "p.csv")
    rows = read_csv(Path("p.csv").read_text())
    assert len(rows) == 45
    for row in rows:
        expected = logits[paths.index(Path(row["file"]))].softmax(0)[CLASSES.index(row["label"])]
        assert float(row["probability"]) == pytest.approx(expected.item(), abs=1e-4)
    assert all(Path(r["file"]).parent.name == r["label"] for r in rows if r["rank"] == "1")


def test_predict_names_a_broken_file_and_does_the_rest(cli, run):
    Image.new("RGB", (50, 31), (200, 40, 40)).save("big café.JPG")
    Path("broken.png").write_text("no")
    outcome = cli("predict", run, "broken.png", "big café.JPG", status=1)
    assert re.search(r"^big café.JPG +1 +red +[01]\.\d{4}$", outcome.out, re.M)
    assert "broken.png: not an image" in outcome.err


def test_names_stay_text_in_csv(cli, tiny, write_images):
    write_images(Path("odd"), {"train": 6, "test": 1}, colours={"=1+1": 0, "@é": 255})
    cli(*tiny, "--data", "odd", "--n_epochs", 1, "--save", "a")
    cli("evaluate", "a", "--csv", "e.csv")
    assert [r["class"] for r in read_csv(Path("e.csv").read_text("utf-8-sig"))] == ["'=1+1", "'@é"]
    shutil.copy("odd/test/=1+1/0.png", "+x.png")
    (row,) = read_csv(cli("predict", "a", "+x.png", "--csv").out)
    assert row["file"] == "'+x.png" and row["label"] in ("'=1+1", "'@é")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("evaluate run --csv", "x.csv"),
        ("evaluate run --predictions", "x.csv"),
        ("evaluate run --plot", "x.png"),
        ("evaluate run --plot", "x.svg"),
        ("evaluate run --plot", "x.pdf"),
        ("predict run run/curves.png --csv", "x.csv"),
        ("export run --output", "x.pt2"),
    ],
)
def test_an_output_replaces_only_its_own_kind(cli, run, command, name):
    words, mine = [*command.split(), name], "file,label\na.png,cat\n"
    Path(name).write_text(mine)
    assert "--overwrite" in cli(*words, status=2).err and Path(name).read_text() == mine
    cli(*words, "--overwrite")
    cli(*words)
    if name == "x.csv":  # a column that the user has added
        Path(name).write_text(Path(name).read_text().replace("\n", ",checked\n"))
        cli(*words, status=2)


def test_overwrite_removes_the_old_exports_and_no_other_model(cli, tiny, run):
    cli("export", run, "--format", "pt2")
    shutil.copy(run / "model.pt2", run / "copy.pt2")
    (run / "other.onnx").write_text("mine")
    cli(*tiny, "--n_epochs", 1, "--save", run, "--overwrite")
    assert [x.name for x in run.iterdir() if x.suffix in (".pt2", ".onnx")] == ["other.onnx"]


def test_a_new_run_leaves_the_exports_in_its_folder(cli, tiny, run):
    Path("models").mkdir()
    cli("export", run, "--output", "models/model.pt2")
    cli(*tiny, "--n_epochs", 1, "--save", "models")
    assert Path("models/model.pt2").exists()


def test_export_pt2(cli, run, reference):
    _, x, logits = reference
    cli("export", run, "--output", "m.pt2")
    extra = {"classes.json": ""}
    program = torch.export.load("m.pt2", extra_files=extra)
    assert json.loads(extra["classes.json"]) == CLASSES
    assert "densenet_efficient" not in " ".join(str(node.target) for node in program.graph.nodes)
    for count in (1, 15):
        torch.testing.assert_close(program.module()(x[:count]), logits[:count], atol=1e-4, rtol=0)


def test_export_onnx(cli, run, reference):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    _, x, logits = reference
    cli("export", run)
    session = runtime.InferenceSession(run / "model.onnx", providers=["CPUExecutionProvider"])
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == CLASSES
    for count in (1, 15):
        (found,) = session.run(["logits"], {"images": x[:count].numpy()})
        np.testing.assert_allclose(found, logits[:count], atol=1e-4)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate nowhere", "nowhere is not a run's folder"),
        ("evaluate run --batch_size 0", "--batch_size is '0'"),
        ("evaluate run --csv run/results.csv", "would replace"),
        ("evaluate run --csv run/manifest.csv --overwrite", "would replace"),
        ("evaluate run --csv no/e.csv", "a folder that exists"),
        ("predict run --csv run/curves.png run/curves.png", "would replace"),
        ("predict run nowhere.png", "nowhere.png is not a file or a folder"),
        ("predict run run --top 0", "--top is 0"),
        ("export run --output m.bin", "must end in .onnx or .pt2"),
        ("export run --format pt2 --output run/model.pt", "would replace"),
    ],
)
def test_bad_input(cli, run, command, message):
    assert message in cli(*command.split(), status=2).err


@pytest.mark.parametrize("name", ["model.pt", "model.json", "config.yaml"])
@pytest.mark.parametrize("content", [b"", b"[]", b'{"classes": 3}'])
def test_a_damaged_file_is_named(cli, run, name, content):
    (run / name).write_bytes(content)
    assert name in cli("evaluate", run, status=2).err
