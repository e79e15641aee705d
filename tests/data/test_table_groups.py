import numpy as np
import pytest
from PIL import Image

from densenet_efficient.app.data.config import DataConfig
from densenet_efficient.app.data.prepare import load_data
from densenet_efficient.app.data.table import read_table
from densenet_efficient.errors import InputError
from tests.data.tables import numbers, table, write_patients


def test_a_split_column_is_honoured(root):
    names = ["Train", "train", "val", "TEST"]
    rows = [f"{n}.png,{'ab'[n % 3 > 0]},{names[n % 4]}" for n in range(40)]
    (root / "split.csv").write_text("\n".join(["file,label,set", *rows]))
    _, data = load_data(DataConfig(data=root / "split.csv"))
    assert (numbers(data.valid), numbers(data.test)) == ({*range(2, 40, 4)}, {*range(3, 40, 4)})
    assert len(data.train) == 20


def test_a_group_stays_in_one_split(root):
    patients = np.random.default_rng(0).integers(12, size=40)
    rows = [f"{n}.png,{'ab'[n % 2]},p{patients[n]}" for n in range(40)]
    (root / "groups.csv").write_text("\n".join(["file,label,patient", *rows]))
    held_out = set()
    for seed in range(5):
        flags = {"data": root / "groups.csv", "valid_size": 10, "seed": seed}
        _, data = load_data(DataConfig(**flags))
        train, valid = ({patients[n] for n in numbers(x)} for x in (data.train, data.valid))
        assert not train & valid and 7 <= len(data.valid) <= 13 and len(data.train) >= 27
        held_out.add(frozenset(valid))
    assert len(held_out) > 2
    assert any("12 groups from column patient" in note for note in data.notes)
    assert not load_data(DataConfig(**flags, group_column="none"))[1].groups


@pytest.mark.parametrize(
    ("name", "cell", "grouped"),
    [
        *((name, "{}", True) for name in ("Patient ID", "MRN", "subject_id", "anon_patient_no")),
        *((name, "HAM_{}", True) for name in ("lesion_id", "case", "StudyInstanceUID", "PID")),
        *((name, "{}", True) for name in ("patient_idx", "patient.id", "PatientID_x", "mrn_hash")),
        *((name, "{}", False) for name in ("Patient Age", "site", "pT")),
    ],
)
def test_which_columns_name_patients(read, name, cell, grouped):
    source = read(table(f"file,label,{name}", *(f"a,{cell.format(n // 2)}" for n in range(20))))
    assert len(set(source.groups.values())) == 10 * grouped


def test_one_file_named_like_a_patient_does_not_displace_a_column(tmp_path):
    for name in ("P1010001_a", "b", "c"):
        Image.new("L", (4, 4)).save(tmp_path / f"{name}.png")
    (tmp_path / "t.csv").write_text("file,lesion_id,label\nP1010001_a,7,a\nb,7,a\nc,8,b")
    assert list(read_table(tmp_path / "t.csv", DataConfig()).groups.values()) == ["7", "7", "8"]


def test_a_patient_in_a_path_is_the_same_as_in_a_column(tmp_path):
    for value, name in enumerate(("a", "b", "new/a/patient007_1")):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        Image.new("L", (4, 4), value).save(tmp_path / f"{name}.png")
    (tmp_path / "t.csv").write_text("file,patient,label\na.png,7,a\nb.png,8,b")
    with pytest.raises(InputError, match="the test split: 7"):
        load_data(DataConfig(data=tmp_path / "t.csv", test_data=tmp_path / "new"))


def test_a_patient_goes_before_a_lesion_and_a_finding_is_neither(read):
    rows = (f"{n},{n // 4},{n % 2},{n // 2 % 2}" for n in range(8))
    source = read(table("file,lesion_id,patient_id,lesion,person", *rows))
    assert (source.classes, len(set(source.groups.values()))) == (["lesion", "person"], 2)


@pytest.mark.parametrize(
    ("names", "cells", "splits"),
    [
        ("is_test", ["0", "1"], ["train", "test"]),
        ("Is Valid", ["False", "True"], ["train", "valid"]),
        ("is_train", ["yes", "no"], ["train", "test"]),
        ("is_training_image", ["1", "0"], ["train", "test"]),
        ("set", ["train", "val2017", "test_a"], ["train", "valid", "test"]),
        ("holdout", ["", "x"], ["train", "test"]),
        ("is_train,is_val,is_test", ["1,0,0", "0,1,0", "0,0,1"], ["train", "valid", "test"]),
    ],
)
def test_a_yes_no_column_may_be_the_split(read, root, names, cells, splits):
    source = read(table(f"file,Mass,Edema,{names}", *(f"1,0,{cell}" for cell in cells)))
    expected = {split: [str(root / f"scans/{n}.png")] for n, split in enumerate(splits)}
    assert {name: x.paths for name, x in source.splits.items()} == expected
    assert source.classes == ["Mass", "Edema"]


def test_an_image_with_rows_in_two_splits_is_held_out(read):
    source = read("file,label,split\n0.png,a,train\n1.png,b,train\n0.png,a,test\n")
    assert (source.train.labels.tolist(), source.test.labels.tolist()) == ([1], [0])
    assert "1 images have rows in two splits, and are held out" in source.notes


def test_patients_in_the_paths(tmp_path):
    rows = [f"{path},{'ab'[n % 2]}" for n, path in enumerate(write_patients(tmp_path, 6))]
    (tmp_path / "t.csv").write_text("\n".join(["Path,label", *rows]))
    _, data = load_data(DataConfig(data=tmp_path / "t.csv", valid_size=7))
    assert len(data.valid) == 8 and len({n // 4 for n in numbers(data.valid)}) == 2
    with pytest.raises(InputError, match="matches nothing in files/p1000"):
        load_data(DataConfig(data=tmp_path / "t.csv", group_pattern="patient"))


def test_a_row_may_name_a_studys_folder(tmp_path):
    paths = write_patients(tmp_path, 3)
    rows = [f"{1000 + n // 2},{5000 + n},{n % 2},1" for n in range(6)]
    (tmp_path / "t.csv").write_text("\n".join(["subject_id,study_id,Mass,Edema", *rows]))
    source = read_table(tmp_path / "t.csv", DataConfig())
    assert source.train.paths == [str(tmp_path / path) for path in paths]
    assert source.train.labels[:, 0].tolist() == [0, 0, 1, 1] * 3
    assert len(set(source.groups.values())) == 3
    by_study = read_table(tmp_path / "t.csv", DataConfig(group_column="none")).groups
    assert len(set(by_study.values())) == 6
    before = load_data(DataConfig(data=tmp_path / "t.csv"))[1].fingerprint
    moved = tmp_path.rename(tmp_path.with_name(tmp_path.name + "-moved"))
    assert load_data(DataConfig(data=moved / "t.csv"))[1].fingerprint == before


def test_a_group_by_its_spelling(read):
    source = read(table("file,label,p", "a,100", "a,1.00E+02", "a,0100", "a,N/A"), group_column="p")
    assert list(source.groups.values()) == ["100"] * 3


@pytest.mark.parametrize("findings", [False, True])
def test_folds_are_stratified_and_cover_each_group_once(root, findings):
    cells = (f"{n // 2},{int(n < 8)}" + f",{n % 2}" * findings for n in range(40))
    (root / "folds.csv").write_text(
        table("file,patient," + ("a,b" if findings else "label"), *cells)
    )
    flags = {"data": root / "folds.csv", "group_column": "patient", "folds": 4}
    folds = [load_data(DataConfig(**flags, fold=n, seed=n, image_size=4 + n))[1] for n in range(4)]
    assert sorted(n for data in folds for n in numbers(data.valid)) == [*range(40)]
    for data in folds:
        assert not {n // 2 for n in numbers(data.valid)} & {n // 2 for n in numbers(data.train)}
        assert len(data.valid) == 10 and sum(n < 8 for n in numbers(data.valid)) == 2


def test_validation_that_lacks_a_class_is_warned_of(root):
    (root / "t.csv").write_text(table("file,label,split", "a,train", "b,train", "a,val"))
    (warning,) = load_data(DataConfig(data=root / "t.csv"))[1].warnings
    assert "validation split lacks images of b" in warning


@pytest.mark.parametrize("splits", [("train", "test"), ("train", "val"), ("val", "test")])
def test_a_patient_in_two_of_the_tables_splits_stops_the_run(root, splits):
    cells = ["a,1,train", "b,2,train", f"a,007,{splits[0]}", f"b,7.0,{splits[1]}"]
    (root / "t.csv").write_text(table("file,label,patient,split", *cells))
    with pytest.raises(InputError, match=r"split: 7\. .*--group_column none"):
        load_data(DataConfig(data=root / "t.csv"))
