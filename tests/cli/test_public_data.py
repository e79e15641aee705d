"""The commands of docs/data.md, on made-up data that is laid out as those data sets are."""

import csv
import io
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

PAGE = (Path(__file__).parents[2] / "docs/data.md").read_text(encoding="utf-8")
COMMANDS = re.search(r"## Public.*?```sh\n(.*?)```", PAGE, re.S)[1].replace("\\\n", "").splitlines()
SMALL = "--block_config 1,1 --growth_rate 4 --image_size 16 --n_epochs 1 --save run"
# A table's header, and for image n its path and its rows.
LAYOUTS = {
    "nih": (
        "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,OriginalImage[Width,Height]",
        lambda n: f"images_001/images/{n:08}_000.png",
        lambda n: f"{n:08}_000.png,{('No Finding', 'Mass|Edema')[n % 2]},0,{n // 4},57,8,8",
    ),
    "chexpert": (
        "Path,Sex,Age,Frontal/Lateral,Edema,Fracture",
        lambda n: f"all/patient{n // 4:05}/study{n}/view1_frontal.jpg",
        lambda n: (
            f"CheXpert-v1.0/all/patient{n // 4:05}/study{n}/view1_frontal.jpg,Male,68,"
            + ("Frontal,,1.0", "Lateral,-1.0,")[n % 2]
        ),
    ),
    "rsna": (
        "patientId,x,y,width,height,Target",
        lambda n: f"stage_2_train_images/0a-{n}.png",
        lambda n: f"0a-{n},2,4,3,3,1\n0a-{n},5,4,2,3,1" if n % 2 else f"0a-{n},,,,,0",
    ),
    "ham": (
        "lesion_id,image_id,dx,dx_type,age,sex,localization",
        lambda n: f"HAM10000_images_part_{1 + n % 2}/ISIC_{n:07}.jpg",
        lambda n: f"HAM_{n // 2:07},ISIC_{n:07},{('nv', 'mel')[n // 2 % 2]},histo,80.0,male,scalp",
    ),
}


def read_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.mark.parametrize(
    ("command", "summary"),
    [(command, "28 training, 4 validation, 8 test; 2 findings") for command in COMMANDS[:2]]
    + [(command, "36 training, 4 validation; 2 classes") for command in COMMANDS[2:]],
    ids=list(LAYOUTS),
)
def test_the_documented_command(cli, command, summary):
    words = shlex.split(re.sub(r"--weights \S+", "", command))[1:]
    table = Path(words[words.index("--data") + 1])
    header, path_of, rows_of = LAYOUTS[table.parent.name]
    for n in range(40):
        (table.parent / path_of(n)).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 6 * n).save(table.parent / path_of(n))
    rows = [*map(rows_of, range(40))]
    table.write_text("\n".join([header, *rows[: 32 if table.parent.name == "chexpert" else 40]]))
    (table.parent / "valid.csv").write_text("\n".join([header, *rows[32:]]))
    (table.parent / "test_list.txt").write_text("\n".join(f"{n:08}_000.png" for n in range(8)))
    assert summary in cli(*words, *SMALL.split()).out
    assert "sensitivity" in cli("evaluate", "run").out


@pytest.fixture
def study(cli):
    """A run on 16-bit scans of two classes, of which the first 20 are for testing."""
    random, rows = np.random.default_rng(0), ["file,patient,split,label"]
    for n in range(60):
        Image.fromarray(random.normal(900 + n % 2 * 20, 99, (8, 8)).astype("u2")).save(f"{n}.png")
        rows.append(f"{n}.png,{n // 2},{('test', 'val', 'train')[n // 20]},{'ab'[n % 2]}")
    Path("t.csv").write_text("\n".join(rows))

    def train(*flags):
        return cli("train", "--data", "t.csv", "--group_column", "patient", *SMALL.split(), *flags)

    return train


def test_the_predictions_give_the_figures_at_validations_threshold(cli, study):
    study()
    out = cli("evaluate", "run", "--predictions", "p.csv", "--csv", "e.csv").out
    assert "over 10 groups" in out and "top-5" not in out
    rows, figures = read_csv(Path("p.csv").read_text()), read_csv(Path("e.csv").read_text())[1]
    assert sorted(int(Path(row["file"]).stem) for row in rows) == [*range(20)]
    truth = np.array([row["label"] == "b" for row in rows])
    chances = np.array([float(row["probability_b"]) for row in rows])
    assert float(figures["auroc"]) == pytest.approx(roc_auc_score(truth, chances))
    threshold = float(figures["threshold"])
    assert float(figures["sensitivity"]) == (chances[truth] >= threshold).mean()
    assert float(figures["specificity"]) == (chances[~truth] < threshold).mean()

    Path("valid.txt").write_text("\n".join(f"{n}.png" for n in range(20, 40)))
    rows = read_csv(cli("predict", "run", "valid.txt", "--top", 2, "--csv").out)
    chances = np.array([float(row["probability"]) for row in rows if row["label"] == "b"])
    youden = [(chances[1::2] >= x).sum() - (chances[::2] >= x).sum() for x in (threshold, *chances)]
    assert youden[0] == max(youden)


@pytest.mark.parametrize(("figure", "best"), [("loss", min), ("average_precision", max)])
def test_a_flag_picks_the_best_epoch(study, run_at, figure, best):
    out = study("--best_by", figure, "--n_epochs", 3, "--batch_size", 4).out
    row = best(reversed(run_at("run").rows()), key=lambda row: float(row[f"valid_{figure}"]))
    assert f"is epoch {row['epoch']}, the best on validation by {figure}" in out


def test_evaluate_leaves_out_the_images_and_patients_of_training(cli, study):
    study()
    Path("copy.png").write_bytes(Path("59.png").read_bytes())
    Path("new.csv").write_text("file,patient,label\ncopy.png,x,b\n1.png,020,b\n0.png,0,a")
    outcome = cli("evaluate", "run", "--data", "new.csv", "--predictions", "-")
    assert [row["id"] for row in read_csv(outcome.out)] == ["0.png"]
    assert "on them (1) or on their patients (1)" in outcome.err


@pytest.mark.parametrize(
    ("depth", "values"),
    [("u2", (4000, 5000)), ("u2", (0, 20000)), ("u2", (880, 900)), ("u1", (0, 4096))],
)
def test_a_scan_that_the_model_cannot_see_gets_no_probability(cli, study, depth, values):
    for path in Path().glob("*.png"):
        Image.fromarray(np.asarray(Image.open(path)).astype(depth)).save(path)
    study()
    Image.fromarray(np.linspace(*values, 64).reshape(8, 8).astype("u2")).save("odd.png")
    Path("new.csv").write_text("file,label\nodd.png,a\n0.png,a")
    outcome = cli("predict", "run", "new.csv", "--csv", status=1)
    assert [row["id"] for row in read_csv(outcome.out)] == ["0.png"]
    for text in (outcome.err, cli("evaluate", "run", "--data", "new.csv", status=2).err):
        assert re.search(r"odd.png: its values.* are nearly blank", text)


def test_each_images_own_window_is_stored_and_used(cli, study):
    study("--window", "image")
    assert json.loads(Path("run/model.json").read_text())["window"] == "image"
    Image.fromarray(np.asarray(Image.open("0.png")) * 16).save("deeper.png")
    one, other = read_csv(cli("predict", "run", "0.png", "deeper.png", "--csv").out)
    assert float(one["probability"]) == pytest.approx(float(other["probability"]), abs=1e-5)
    cli("train", "--resume", "--save", "run", "--n_epochs", 2)
    assert torch.load("run/checkpoint.pt")["config"]["window"] == "image"


def test_the_runs_own_validation_images_are_known_under_data(cli, study):
    Path("t.csv").write_text(Path("t.csv").read_text().replace(",test,", ",train,"))
    Path("new.csv").write_text("file,split,label\nx.png,val,a")
    Image.fromarray(np.asarray(Image.open("0.png")).T).save("x.png")
    study()
    assert "too high" in cli("evaluate", "run", "--data", "t.csv").out
    assert "too high" not in cli("evaluate", "run", "--data", "new.csv").out
