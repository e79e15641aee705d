import shutil

import pytest
from PIL import Image

from densenet_efficient.app import text as _text
from densenet_efficient.app.data.config import DataConfig
from densenet_efficient.app.data.prepare import load_data
from densenet_efficient.errors import InputError


def fill(root, pattern, splits=("train", "test"), test_classes=("cat", "dog")):
    for s, split in enumerate(splits):
        for c, label in enumerate(test_classes if s else ("cat", "dog")):
            folder = root / pattern.format(split=split, label=label)
            folder.mkdir(parents=True, exist_ok=True)
            for index in range(2):
                Image.new("RGB", (4, 4), (s, c, index)).save(folder / f"{s}-{label}-{index}.png")
    return root


def load(root, **flags):
    return load_data(DataConfig(data=root, **flags))[1]


@pytest.fixture
def clean(tmp_path):
    return fill(tmp_path / "clean", "{split}/{label}")


def assert_same(data, clean):
    assert (data.classes, data.fingerprint) == (["cat", "dog"], load(clean).fingerprint)
    assert len(data.train) == len(data.test) == 4


@pytest.mark.parametrize(
    ("pattern", "options"),
    [
        ("{split}/{split}/{label}", {}),
        ("pets/pets/{split}/{label}", {}),
        ("{split}/images/{label}", {}),
        ("{split}/{label}/{label}", {}),
        ("{label}/{split}", {}),
        ("{split}/{label}", {"test_classes": ("Cat", "DOG")}),
        ("{split}/{label}", {"splits": ("train_images", "eval_images")}),
        ("{split}/{label}", {"splits": ("TrainingSet", "testset")}),
        ("{split}/{label}", {"splits": ("train", "holdout")}),
        ("{split}/{split}/{label}", {"splits": ("seg_train", "seg_test")}),
    ],
)
def test_a_layout_reads_as_the_clean_one(tmp_path, clean, pattern, options):
    assert_same(load(fill(tmp_path / "odd", pattern, **options)), clean)


def test_a_second_copy_beside_the_splits_is_skipped(tmp_path, clean):
    odd = fill(fill(tmp_path / "odd", "{split}/{label}"), "odd/{split}/{label}")
    assert_same(load(odd), clean)


def test_folders_without_images_beside_the_data_are_no_classes(tmp_path, clean):
    odd = fill(tmp_path / "odd", "pets/{split}/{label}")
    (odd / "notes").mkdir()
    assert_same(load(odd), clean)


def test_tiny_imagenet(tmp_path, clean):
    root = fill(tmp_path / "tiny", "{split}/{label}/images", ("train", "val"))
    (root / "val/images").mkdir()
    lines = []
    for label in ("cat", "dog"):
        for path in sorted(root.glob(f"val/{label}/images/*")):
            lines.append(f"{path.name}\t{label}\t0\t0\t3\t3\n")
            path.rename(root / "val/images" / path.name)
        shutil.rmtree(root / "val" / label)
    shutil.copytree(root / "val/images", root / "test/images")
    (root / "val/val_annotations.txt").write_text("".join(lines))
    data = load(root)
    assert_same(data, clean)
    assert any("the unlabelled test images" in note for note in data.notes)
    (root / "val/val_annotations.txt").write_text("".join(lines) + "gone.png\tcat\n")
    with pytest.raises(InputError, match=r"row 5.*gone\.png"):
        load(root)


@pytest.mark.parametrize(
    ("link", "target", "words"),
    [
        ("train/cat/up", "..", "own parent folders"),
        ("train/up", "../..", "own parent folders"),
        ("train/bird", "../../unmounted", "broken links"),
    ],
)
def test_a_link_that_is_not_followed_is_named(tmp_path, clean, link, target, words):
    root = fill(tmp_path / "odd", "{split}/{label}")
    (root / link).symlink_to(target)
    data = load(root)
    assert_same(data, clean)
    assert data.warnings == [w for w in data.warnings if words in w and str(root / link) in w] != []


@pytest.mark.parametrize("size", [4, 80])
def test_a_repeated_image_is_named_and_never_in_two_splits(clean, size):
    assert load(clean, image_size=size).warnings == []
    Image.open(clean / "train/cat/0-cat-0.png").save(clean / "train/dog/copy.bmp")
    (warning,) = load(clean, image_size=size).warnings
    assert "two labels" in warning and "copy.bmp" in warning and "0-cat-0.png" in warning
    (clean / "train/dog/copy.bmp").rename(clean / "test/cat/copy.bmp")
    data = load(clean, image_size=size)
    assert (len(data.train), len(data.test)) == (3, 5)
    assert "left out 1 training images" in data.notes[0] and "0-cat-0.png" in data.notes[0]


def test_a_grey_image_saved_in_colour_is_a_copy(clean):
    Image.new("L", (4, 4), 99).save(clean / "train/cat/grey.png")
    Image.new("RGB", (4, 4), (99, 99, 99)).save(clean / "test/cat/grey.png")
    assert len(load(clean).train) == 4


def test_a_long_scan_shows_progress(clean, capsys, monkeypatch):
    load(clean)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(_text, "QUIET_SECONDS", 0)
    monkeypatch.setattr(_text, "LOG_EVERY_SECONDS", 0)
    load(clean)
    err = capsys.readouterr().err
    assert "listing: 8 files" in err and "checking images: 100%|##########| 8/8" in err
