"""Runs that releases stopped in their second epoch. Never write them again with newer code.

Each has `expected.json`: what that release predicted, scored, and reached when resumed.
"""

import csv
import io
import json
import os
import re
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.cli import stored_data


def unpack(name, kind):
    with tarfile.open(Path(__file__).with_name(name)) as archive:
        Path("run").mkdir()
        for member in archive:
            if (path := Path(member.name)).parent.name == kind:
                Path("run", path.name).write_bytes(archive.extractfile(member).read())


def point_at_data():
    config = Path("run/config.yaml")
    config.write_text(re.sub(r"data: /.*/data", "data: data", config.read_text()))


def write_study(kind):
    """Full of what format 3 reads differently: order, spellings, lists, repeats, 8-bit DICOM."""
    Path("study").mkdir()
    cells = {
        "classes": ("1", "0", "250.0", "250.00", "401.1"),
        "lists": ("b\xa0c|a", "b c", "\"['a', 'b']\"", "No Finding", "a"),
    }[kind]
    lines = ["file,patient,label"]
    for index in range(40):
        values = ((np.arange(64).reshape(8, 8) * 7 + index * 13) % 40 + index % 5 * 30).astype("u1")
        name = f"{index}.{'dcm' if kind == 'classes' else 'png'}"
        if kind == "classes":
            pydicom = pytest.importorskip("pydicom")
            file = pydicom.Dataset()
            file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
            file.set_pixel_data(values, "MONOCHROME2", 8)
            file.save_as(f"study/{name}", enforce_file_format=True)
        else:
            Image.fromarray(values).save(f"study/{name}")
        lines += [f"{name},{index // 2},{cells[(index + n) % 5]}" for n in range(1 + (index == 7))]
    Path("study/labels.csv").write_text("\n".join(lines), encoding="utf-8")


@pytest.mark.parametrize("kind", ["classes", "lists"])
def test_a_table_run_of_format_2_predicts_scores_and_resumes_as_it_did(cli, run_at, kind):
    unpack("table-runs-of-d020e08.tar.xz", kind)
    write_study(kind)
    config, expected = Path("run/config.yaml"), json.loads(Path("run/expected.json").read_text())
    config.write_text(re.sub(r"(?m)^data: .*", "data: study/labels.csv", config.read_text()))
    assert run_at("run").load()["format_version"] == 2
    Path("old.yaml").write_text(config.read_text())

    out = cli("predict", "run", *Path("study").glob("3.*"), "--top", 9, "--csv").out
    found = {row["label"]: float(row["probability"]) for row in csv.DictReader(io.StringIO(out))}
    assert found == pytest.approx(expected["probabilities"], abs=1e-5)
    assert re.search(rf"^loss +{expected['loss']}", cli("evaluate", "run").out, re.M)
    out = cli("train", "--resume", "--save", "run", "--data", "study/labels.csv").out
    assert "resuming after 1 epoch and 2 steps" in out
    last = run_at("run").rows()[-1]
    losses = [float(last["train_loss"]), float(last["valid_loss"])]
    assert losses == pytest.approx(expected["resumed"], rel=1e-4)
    assert "loss" in cli("evaluate", "run").out  # now stored in the newest format

    flags = ["--label_separator", "none"] * (kind == "classes")
    out = cli("train", "--config", "old.yaml", "--merge_rows", *flags, "--dry_run").out
    assert "20 groups from column patient" in out


@pytest.fixture(params=stored_data.KINDS)
def expected(request):
    """Of a run of format 3, in `run`, whose data has since moved to `data`."""
    unpack("runs-of-5ea1a3d.tar.xz", request.param)
    flags = stored_data.KINDS[request.param]().split()
    point_at_data()
    found = json.loads(Path("run/expected.json").read_text())
    return found | {"kind": request.param, "flags": flags}


def listed_splits():
    splits = {}
    if Path("run/manifest.csv").exists():
        for row in csv.DictReader(io.StringIO(Path("run/manifest.csv").read_text("utf-8-sig"))):
            splits.setdefault(row["split"], []).append(os.path.relpath(row["file"]))
    return splits


def test_a_run_of_format_3_predicts_and_resumes_as_it_did(cli, run_at, expected):
    deep = {"top": 4000, "dtype": "u2"} if expected["kind"] == "classes" else {}
    stored_data.save("new.png", stored_data.pixels(99, **deep))
    rows = csv.DictReader(io.StringIO(cli("predict", "run", "new.png", "--top", 99, "--csv").out))
    found = {row["label"]: float(row["probability"]) for row in rows}
    assert found == pytest.approx(expected["probabilities"], abs=1e-5)

    assert run_at("run").load()["format_version"] == 3
    cli("train", "--resume", "--save", "run", *expected["flags"])
    last = run_at("run").rows()[-1]
    losses = [float(last["train_loss"]), float(last["valid_loss"])]
    assert losses == pytest.approx(expected["resumed"], rel=1e-4)
    assert listed_splits() == expected["splits"]
    cli("train", "--resume", "--save", "run", "--n_epochs", 3)  # now from the newest format
    assert listed_splits() == expected["splits"]


def test_evaluate_writes_an_old_runs_manifest(cli, run_at, expected):
    out = cli("evaluate", "run", "--include_trained").out
    row, split = run_at("run").rows()[0], "test" if "test images" in out else "valid"
    assert re.search(rf"^error +{float(row[f'{split}_error']):.2%}", out, re.M)
    assert listed_splits() == expected["splits"]


def test_an_old_run_knows_its_images_once_its_data_is_gone(cli):
    unpack("runs-of-5ea1a3d.tar.xz", "folders")
    stored_data.folders()
    Path("new/b").mkdir(parents=True)
    Path("data/train/b/large.jpg").rename("new/b/renamed.jpg")
    stored_data.save("new/b/unseen.png", stored_data.pixels(99))
    assert "left out 1 of 2 images" in cli("evaluate", "run", "--data", "new").err


def test_an_old_run_is_not_scored_on_the_patients_that_it_leaked(cli):
    unpack("runs-of-5ea1a3d.tar.xz", "folders")
    stored_data.folders()
    point_at_data()
    assert "on them (1) or on their patients (7)" in cli("evaluate", "run", status=2).err
