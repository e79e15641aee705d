import csv
import io
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from densenet_efficient.app.data.config import DataConfig
from densenet_efficient.app.data.table import read_table
from densenet_efficient.app.training import loop

SMALL = ["train", "--block_config", 1, "--growth_rate", 2, "--n_epochs", 1]
# A header, each image's cells, and the flags that they need.
TABLES = {
    "classes": ("label", ["=1+1", "NA", "007", "a;b"], "--blank class --label_separator none"),
    "findings": ("-x,Größe", ["1,", ",0", "-1,1", ",", "0,"], "--blank unknown"),
    "one finding": ("mass", ["1", "0", "", ""], "--blank unknown"),
    "a finding called label": ("label", ["1", "0", "", "-1"], "--blank unknown --uncertain 0"),
    "findings called file": ("labels", ["file|ID", "group|digest", "split"], ""),
    "lists": ("labels", ["a|b", "b", "No Finding"], ""),
}


@pytest.fixture(autouse=True)
def _no_curves(monkeypatch):
    monkeypatch.setattr(loop.report, "curves_png", lambda *_: b"")


def write_study(kind="classes"):
    header, cells, flags = TABLES[kind]
    Path("study/images").mkdir(parents=True)
    for n in range(40):
        Image.new("L", (4, 4), n).save(f"study/images/{n:03}.png")
    rows = (f"{n:03},{n // 2},{int(n >= 32)},{cells[n % len(cells)]}" for n in range(40))
    Path("study/t.csv").write_text("\n".join([f"id,patient,is_test,{header}", *rows]), "utf-8")
    return ["--data", "study/t.csv", *flags.split()]


def read(path):
    header, *lines = csv.reader(io.StringIO(Path(path).read_text("utf-8-sig")))
    names = [f"{name} again" if name in header[:at] else name for at, name in enumerate(header)]
    rows = [dict(zip(names, line)) for line in lines]
    return sorted(rows, key=lambda row: row["file"])


@pytest.mark.parametrize("kind", TABLES)
def test_a_manifest_is_a_table_that_repeats_the_run_with_no_flag(cli, kind):
    out = cli("train", *write_study(kind), "--dry_run", "--save", "dry").out
    assert "8 test" in out and {x.name for x in Path("dry").iterdir()} <= {".lock", "manifest.csv"}
    rows = read("dry/manifest.csv")
    assert [(row["id"], row["group"]) for row in rows] == [
        (f"{n:03}", str(n // 2)) for n in range(40)
    ]
    header, *lines = Path("dry/manifest.csv").read_text("utf-8-sig").splitlines()
    Path("copy.csv").write_text(
        "\n".join([f"{header},note", *(f"{x},seen" for x in lines)]), "utf-8"
    )
    cli(*SMALL, "--data", "copy.csv", "--seed", 9, "--save", "dry")
    assert read("dry/manifest.csv") == rows
    cli("train", "--resume", "--save", "dry", "--n_epochs", 2)


def read_with_added_column(folder, rows, **keys):
    lines = ["file,split,group,id,digest,label,added"]
    for n, row in enumerate(rows):
        Image.new("L", (4, 4), n).save(folder / f"{n}.png")
        lines.append(f"{n}.png,train,,,h0,{row}")
    (folder / "manifest.csv").write_text("\n".join(lines))
    return read_table(folder / "manifest.csv", DataConfig(**keys))


@pytest.mark.parametrize(
    ("rows", "classes"),
    [
        (["cat,0", "dog,1"], ["cat", "dog"]),
        (["0,0", "1,1", "2,1"], ["0", "1", "2"]),
        (["0,yes", "1,no"], ["0", "1"]),
    ],
)
def test_a_column_added_after_the_class_is_a_note(tmp_path, rows, classes):
    source = read_with_added_column(tmp_path, rows)
    assert (source.classes, source.problems) == (classes, [])


def test_a_binary_column_after_a_binary_label_is_ambiguous(tmp_path):
    rows = ["1,0", "0,1"]
    (problem,) = read_with_added_column(tmp_path, rows).problems
    assert "--label_columns label if" in problem and '--label_columns "label,added"' in problem
    for asked, classes in {("label",): ["0", "1"], ("label", "added"): ["label", "added"]}.items():
        source = read_with_added_column(tmp_path, rows, label_columns=asked)
        assert (source.classes, source.problems) == (classes, [])


@pytest.mark.parametrize(
    "text",
    [
        "My study\n\nfile,split,group,id,digest,label\n0.png,train,,,h0,dog\n1.png,test,,,h0,cat",
        "sep=;\nFile;Split;Group;ID;Digest;Label\n0.png;train;;;h0;dog\n1.png;test;;;h0;cat",
        "label,digest,id,group,split,file\ndog,h0,,,train,0.png\ncat,h0,,,test,1.png",
    ],
)
def test_a_manifest_is_recognised_however_it_was_saved(tmp_path, text):
    for n in range(2):
        Image.new("L", (4, 4), n).save(tmp_path / f"{n}.png")
    (tmp_path / "copy.csv").write_text(text)
    source = read_table(tmp_path / "copy.csv", DataConfig())
    assert (source.classes, source.problems) == (["cat", "dog"], [])
    assert {name: x.labels.tolist() for name, x in source.splits.items()} == {
        "train": [1],
        "test": [0],
    }


def test_the_manifest_of_class_folders_keeps_their_classes_and_splits(cli, images):
    cli(*SMALL, "--data", images, "--seed", 1, "--save", "a")
    cli("train", "--config", "a/config.yaml", "--data", "a/manifest.csv", "--save", "b")
    classes = [json.loads(Path(x, "model.json").read_text())["classes"] for x in "ab"]
    assert classes == [["blue", "green", "red"]] * 2
    assert read("a/manifest.csv") == read("b/manifest.csv")


@pytest.mark.parametrize("kind", ["classes", "lists"])
def test_a_manifest_goes_with_its_runs_config_and_with_moved_images(cli, kind):
    cli(*SMALL, *write_study(kind), "--label_columns", TABLES[kind][0], "--save", "a")
    Path("study/images").rename("pictures")
    flags = ["--data", "a/manifest.csv", "--image_root", "pictures", "--seed", 5]
    cli("train", "--config", "a/config.yaml", *flags, "--save", "b")
    old, new = ([{**row, "file": ""} for row in read(f"{x}/manifest.csv")] for x in "ab")
    assert old == new


def test_resume_and_evaluate_need_no_table_and_follow_moved_images(cli, run_at):
    flags = write_study()
    cli(*SMALL, *flags, "--n_epochs", 2, "--lr", 1e-3, "--schedule", "cosine", "--save", "whole")
    shutil.copytree("whole", "run")
    Path("run/checkpoint-previous.pt").replace("run/checkpoint.pt")
    Path("study").rename("moved")
    assert "no longer in" in cli("evaluate", "run", status=2).err
    Path("moved/other.csv").write_text(Path("moved/t.csv").read_text().replace(",007", ",NA"))
    resume = ["train", "--resume", "--save", "run", "--data"]
    assert "has other labels" in cli(*resume, "moved/other.csv", status=2).err
    cli(*resume, "moved/t.csv")
    run_at("run").assert_identical(run_at("whole"))
    Path("moved/t.csv").unlink()
    cli("evaluate", "run", "--predictions", "p.csv")
    found = [(row["id"], row["label"]) for row in read("p.csv")]
    assert found == [(f"{n:03}", ("'=1+1", "NA", "007", "a;b")[n % 4]) for n in range(32, 40)]
    cli("train", "--resume", "--save", "run", "--n_epochs", 3)


def test_an_edited_manifest_is_neither_resumed_nor_lost(cli):
    cli(*SMALL, *write_study(), "--save", "run")
    edited = Path("run/manifest.csv").read_bytes().replace(b'"train"', b'"test"', 1)
    Path("run/manifest.csv").write_bytes(edited)
    assert "has been edited" in cli("train", "--resume", "--save", "run", status=2).err
    assert Path("run/manifest.csv").read_bytes() == edited
    assert "left out 1 of 9" in cli("evaluate", "run").err


def test_a_users_own_manifest_is_never_replaced(cli):
    flags = write_study()[2:]
    table = Path("study/t.csv").rename("study/manifest.csv")
    before = table.read_bytes()
    for more in ("--overwrite", "--dry_run"):
        assert (
            "rename it"
            in cli(*SMALL, "--data", table, *flags, "--save", "study", more, status=2).err
        )
    assert table.read_bytes() == before


def test_a_resume_cannot_change_how_the_data_was_read(cli):
    cli(*SMALL, *write_study(), "--save", "run")
    err = cli("train", "--resume", "--save", "run", "--group_column", "none", status=2).err
    assert "group_column None, not none" in err
    assert json.loads(Path("run/model.json").read_text())["classes"] == TABLES["classes"][1]


def test_an_empty_data_key_does_not_train_on_cifar(cli):
    Path("c.yaml").write_text("data:\nn_epochs: 1\n")
    assert "data is empty" in cli("train", "--config", "c.yaml", status=2).err
