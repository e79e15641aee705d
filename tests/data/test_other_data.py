"""--valid_data and --test_data."""

import pytest
from PIL import Image

from densenet_efficient.app.data.config import DataConfig
from densenet_efficient.app.data.prepare import load_data
from densenet_efficient.app.data.sources import open_source
from densenet_efficient.errors import InputError
from tests.data.tables import numbers, table


def test_valid_data_is_never_a_test_split(root):
    (root / "one.csv").write_text(table("file,label", *"ab"))
    rows = "file,split,label\n7.png,test,a\n9.png,train,a"
    config = DataConfig(data=root / "one.csv", valid_data=root / "two.csv")
    (root / "two.csv").write_text(rows + "\n8.png,val,b")
    assert numbers(load_data(config)[1].valid) == {8}
    (root / "two.csv").write_text(rows)
    with pytest.raises(InputError, match="no validation split"):
        load_data(config)


@pytest.mark.parametrize("split", ["test", "valid"])
@pytest.mark.parametrize("kind", ["table", "list", "folder"])
def test_other_data_is_matched_by_name_and_never_trained_on(root, tmp_path, kind, split):
    (root / "own.csv").write_text(table("file,label", *"ababab"))
    other = root / "other.txt"
    other.write_text("4.png\n5.png\n" if kind == "list" else "file,label\n5.png,B\n4.png,A\n")
    if kind == "folder":
        other = tmp_path
        for name, value in {"A": 4, "B": 5}.items():
            (other / name).mkdir()
            Image.new("L", (4, 4), value).save(other / name / "x.png")
    _, data = load_data(DataConfig(data=root / "own.csv", **{f"{split}_data": other}))
    held = data.splits[split]
    assert (held.images[:, 0, 0, 0].tolist(), held.labels.tolist()) == ([4, 5], [0, 1])
    assert numbers(data.train) == {0, 1, 2, 3} and any("left out 2" in x for x in data.notes)


def test_namesakes_in_two_folders_need_a_root_for_each_table(tmp_path):
    for value, name in enumerate(("train/0", "train/1", "other/0", "other/1")):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (4, 4), value).save(tmp_path / f"{name}.png")
    (tmp_path / "a.csv").write_text("id,label\n0,a\n1,b")
    (tmp_path / "b.csv").write_text("id,label\n0,b\n1,a")
    flags = {"data": tmp_path / "a.csv"}
    with pytest.raises(InputError, match="--image_root"):
        load_data(DataConfig(**flags))
    assert numbers(load_data(DataConfig(**flags, exclude="other"))[1].train) == {0, 1}
    flags |= {"image_root": tmp_path / "train", "test_data": tmp_path / "b.csv"}
    with pytest.raises(InputError, match="--test_image_root"):
        load_data(DataConfig(**flags))
    _, data = load_data(DataConfig(**flags, test_image_root=tmp_path / "other"))
    assert (numbers(data.train), numbers(data.test)) == ({0, 1}, {2, 3})


def test_a_listed_test_image_in_a_val_folder_counts_once(tmp_path):
    for value, name in enumerate(("train/a/0", "train/b/1", "val/a/2", "val/b/3")):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.new("L", (4, 4), value).save(tmp_path / f"{name}.png")
    (tmp_path / "list.txt").write_text("3.png\n")
    _, data = load_data(DataConfig(data=tmp_path, test_data=tmp_path / "list.txt"))
    assert (len(data.test), numbers(data.test), numbers(data.valid)) == (1, {3}, {2})


@pytest.mark.parametrize(("test_data", "expected"), [("list.txt", {1}), ("more", {2})])
def test_test_data_is_scored_once_the_training_images_are_gone(tmp_path, test_data, expected):
    for value, name in enumerate(("data/val/a/0", "data/val/b/1", "more/b/2")):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.new("L", (4, 4), value).save(tmp_path / f"{name}.png")
    (tmp_path / "list.txt").write_text("1.png\n")
    _, source = open_source(DataConfig(data=tmp_path / "data", test_data=tmp_path / test_data))
    name, examples = source.held_out()
    found = {Image.open(path).getpixel((0, 0)) for path in examples.paths}
    assert (name, found, set(examples.labels.tolist())) == ("test", expected, {1})


def test_groups_shared_with_relative_test_data_stop_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("one/a/p1", "one/b/p2", "two/a/p2", "two/b/p3"):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.new("L", (4, 4)).save(f"{name}.png")
    with pytest.raises(InputError, match="the training and the test split: 2"):
        load_data(DataConfig(data="one", test_data="two", group_pattern=r"p\d"))


def test_test_data_without_groups_or_with_other_splits_is_said(root):
    (root / "one.csv").write_text(table("file,patient,label", "1,a", "2,b", "3,a", "4,b"))
    (root / "two.csv").write_text("file,split,label\n7.png,test,a\n8.png,val,b\n9.png,train,a")
    data = load_data(DataConfig(data=root / "one.csv", test_data=root / "two.csv"))[1]
    assert "test images have no patient IDs" in data.warnings[0]
    assert any("without the 2 of its other splits" in note for note in data.notes)
