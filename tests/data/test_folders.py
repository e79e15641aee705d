import re
import struct
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from densenet_efficient.app.data import prepare
from densenet_efficient.app.data.config import DataConfig
from densenet_efficient.app.data.images import ImageReader
from densenet_efficient.app.data.prepare import load_data
from densenet_efficient.errors import InputError


def read_image(path, size, channels=3):
    return ImageReader(size, channels).read(path)


def write(root, *names, size=(8, 8)):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size, zlib.crc32(name.encode()) >> 8).save(root / name, "PNG")


def load(root, **settings):
    return load_data(DataConfig(data=str(root), **settings))


def names(data, split):
    return [data.classes[label] for label in split.labels]


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.png", Image.new("L", (9, 5), 77), (77, 77, 77)),
        ("bits.png", Image.new("1", (9, 5), 1), (255, 255, 255)),
        ("palette.gif", Image.new("RGB", (9, 5), (9, 99, 199)).quantize(), (9, 99, 199)),
        ("opaque.png", Image.new("RGBA", (9, 5), (9, 99, 199, 255)), (9, 99, 199)),
        ("clear.png", Image.new("RGBA", (9, 5), (9, 99, 199, 0)), (255, 255, 255)),
        ("half.png", Image.new("LA", (9, 5), (0, 128)), (127, 127, 127)),
        ("cmyk.jpg", Image.new("CMYK", (9, 5), (255, 0, 55, 0)), (0, 255, 200)),
        ("deep.png", Image.new("I;16", (9, 5), 100 * 257), (100, 100, 100)),
        ("deep.tif", Image.new("I;16B", (9, 5), 100 * 257), (100, 100, 100)),
        ("deep.pgm", Image.new("I;16", (9, 5), 100 * 257), (100, 100, 100)),
        ("float.tif", Image.new("F", (9, 5), 0.2), (51, 51, 51)),
    ],
)
def test_every_mode_keeps_its_colour(tmp_path, name, image, colour):
    image.save(tmp_path / name)
    found = read_image(str(tmp_path / name), 4)
    assert found.shape == (4, 4, 3)
    assert np.abs(found.astype(int) - colour).max() <= 1


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    upright = np.zeros((32, 16), np.uint8)
    upright[:16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned a quarter clockwise
    Image.fromarray(np.rot90(upright)).save(tmp_path / f"a.{suffix}", exif=exif)
    found = read_image(str(tmp_path / f"a.{suffix}"), 16, channels=1)[..., 0]
    assert np.abs(found.astype(int) - upright[8:24]).mean() < 5


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tag_of_an_odd_type_does_not_break_a_turned_photo(tmp_path, orientation):
    def photo(name, *tags):
        entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)
        pixels = np.arange(192, dtype=np.uint8).reshape(8, 8, 3)
        Image.fromarray(pixels).save(tmp_path / name, exif=exif)
        return str(tmp_path / name)

    turn, resolution_as_text = (0x112, 3, 1, bytes([orientation])), (0x11A, 2, 3, b"72")
    with Image.open(photo("clean.jpg", turn)) as clean:
        expected = np.array(ImageOps.exif_transpose(clean))
    assert np.array_equal(read_image(photo("odd.jpg", turn, resolution_as_text), 8), expected)


def test_folders_as_people_keep_them(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café au lait")
    write(
        tmp_path, "Train/café au lait/a b.PNG", "Train/tea/2024/é.JPEG", f"val/{decomposed}/c.png"
    )
    write(tmp_path, "Train/tea/wide.png", size=(40, 11))
    write(tmp_path, "Train/.ipynb_checkpoints/x.png", "Train/__MACOSX/tea/x.png")
    for junk in (".DS_Store", "Train/tea/._wide.png", "Train/tea/Thumbs.db", "Train/tea/x.heic"):
        (tmp_path / junk).write_bytes(b"\0\5")
    (tmp_path / "Train/tea/loop").symlink_to(tmp_path / "Train/tea")
    _, data = load(tmp_path)
    assert names(data, data.train) == ["café au lait", "tea", "tea"]
    assert names(data, data.test) == ["café au lait"]
    assert data.train.images.shape == (3, 8, 8, 3)
    assert any("x.heic" in note and "more" not in note for note in data.notes)


def test_a_missing_class_never_shifts_the_labels(tmp_path):
    write(tmp_path, "train/a/1.png", "train/c/1.png", "test/b/1.png", "test/c/1.png")
    _, data = load(tmp_path)
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([0, 2], [1, 2])
    assert [x.partition(",")[0] for x in data.warnings] == [
        "the training split lacks images of b",
        "the test split lacks images of a",
    ]


def test_val_beside_test_is_the_validation_set(tmp_path):
    write(tmp_path, "train/2/1.png", "train/10/1.png", "val/2/1.png", "test/10/1.png")
    _, data = load(tmp_path)
    assert (data.classes, names(data, data.valid)) == (["2", "10"], ["2"])
    with pytest.raises(InputError, match="its own validation split"):
        load(tmp_path, valid_size=1)


def test_classes_that_differ_only_in_case_stay_apart(tmp_path):
    write(tmp_path, "train/a/1.png", "train/A/22.png", "train/b/333.png")
    write(tmp_path, "test/a/55555.png", "test/B/666666.png")
    _, data = load(tmp_path)
    assert (data.classes, names(data, data.test)) == (["A", "a", "b"], ["a", "b"])
    assert data.warnings[0].endswith(": 'A', 'a'")


def test_a_class_may_be_called_train(tmp_path):
    write(tmp_path, "bus/1.png", "train/1.png")
    _, data = load(tmp_path)
    assert (data.classes, data.test) == (["bus", "train"], None)


def test_folders_beside_the_splits_are_named(tmp_path):
    write(tmp_path, "bus/1.png", "train/steam/1.png", "train/diesel/1.png")
    assert load(tmp_path)[1].notes == ["skipped the folders beside train: bus"]


def test_classes_may_resemble_splits_and_runs(tmp_path):
    write(tmp_path, "train_station/2024/1.png", "valley/2024/1.png", "runs/1.png")
    assert load(tmp_path)[1].classes == ["runs", "train_station", "valley"]


def test_unlabelled_test_images_are_skipped_with_a_note(tmp_path):
    write(tmp_path, "train/a/1.png", "train/b/1.png", "test/1.png")
    _, data = load(tmp_path)
    assert data.test is None and "1.png" in data.notes[0]


@pytest.mark.parametrize(
    "pattern", ["fold_{n}/{label}/x.png", "train/p{n}/{label}/x.png", "{label}{n}/{label}/x.png"]
)
def test_shared_subfolders_stop_with_a_pattern_that_reads_them(tmp_path, pattern):
    write(tmp_path, *(pattern.format(n=n, label=x) for n in range(3) for x in ("ill", "well")))
    with pytest.raises(InputError, match="same subfolders") as caught:
        load(tmp_path)
    _, data = load(
        tmp_path, label_pattern=re.search('--label_pattern "(.*?)"', str(caught.value))[1]
    )
    assert sorted(names(data, data.train)) == ["ill"] * 3 + ["well"] * 3


def test_a_rare_class_below_patients_is_noticed(tmp_path):
    write(tmp_path, "p1/0/x.png", "p2/1/x.png", "p3/1/x.png")
    with pytest.raises(InputError, match=re.escape("(0|1)")):
        load(tmp_path)


def test_the_patterns_for_many_folders_go_by_depth(tmp_path):
    write(tmp_path, *(f"train/a{m}/b{n}/x.png" for m in range(13) for n in range(14)))
    with pytest.raises(InputError) as caught:
        load(tmp_path)
    patterns = re.findall('--label_pattern "(.*?)"', str(caught.value))
    assert [len(load(tmp_path, label_pattern=x)[1].classes) for x in patterns] == [14, 13]


def test_a_pattern_finds_the_class_in_a_files_name(tmp_path):
    write(tmp_path, "train/cat.1.png", "train/dog.1.png", "test/1.png")
    with pytest.raises(InputError, match=r"matches nothing in test/1\.png.*--exclude"):
        load(tmp_path, label_pattern="cat|dog")
    assert load(tmp_path, label_pattern="cat|dog", exclude="test/*")[1].classes == ["cat", "dog"]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}/1.png", "{}/1_mask.png"),
        ("{}/scan (1).png", "{}/scan (1)_Mask_1.png"),
        ("{}/3_image.png", "{}/3_mask.png"),
        ("{}/img_3.png", "{}/mask_3.png"),
        ("{}/3.png", "{}/3mask.png"),
        ("{}/3.png", "{}/3_lesion_mask.png"),
        ("{}/1.jpg", "{}/seg-1.png"),
        ("{}/1.png", "{}/masks/1.png"),
        ("{}/images/1.png", "{}/Ground Truth/1.png"),
    ],
)
def test_masks_stop_with_a_glob_that_leaves_them_out(tmp_path, image, mask):
    write(tmp_path, *(name.format(label) for name in (image, mask) for label in "ab"))
    with pytest.raises(InputError, match="masks") as caught:
        load(tmp_path)
    _, data = load(tmp_path, exclude=re.search('--exclude "(.*?)"', str(caught.value))[1])
    assert sorted(data.train.paths) == [str(tmp_path / image.format(label)) for label in "ab"]


def test_a_class_may_be_called_mask_or_person1(tmp_path):
    write(tmp_path, "mask/mask_1.png", "no_mask/1.png", "person1/1.png", "person/person_1.png")
    _, data = load(tmp_path)
    assert len(data.train) == 4 and not data.groups
    (tmp_path / "t.csv").write_text("file,label\nmask/mask_1.png,1\nperson1/1.png,0")
    assert len(load(tmp_path / "t.csv")[1].train) == 2


@pytest.mark.parametrize(
    "name",
    [
        "patient{}_{}",
        "patient00{}/PT_00{}",
        "patient_TCGA-{}/{}",
        "Patient ({})/{}",
        "patients/P0{}/{}",
        "Subject-0{}/{}",
        "sub-{}_ses-{}",
        "x_MRN{}-{}",
        "p1000{}/{}",
        "case_{}_{}",
    ],
)
def test_a_path_may_name_the_patient(tmp_path, name):
    write(tmp_path, *(f"{'ab'[p % 2]}/{name.format(p, n)}.png" for p in range(6) for n in range(3)))
    _, data = load(tmp_path, valid_size=5)
    held, rest = ({data.groups[path] for path in x.paths} for x in (data.valid, data.train))
    assert (len(held), len(rest), len(data.valid)) == (2, 4, 6)


def test_large_images_and_large_sets_stream(tmp_path, monkeypatch):
    write(tmp_path, "a/1.png", "b/1.png", size=(400, 300))
    config, data = load(tmp_path)
    assert (config.image_size, data.train.images) == (224, None)
    assert load(tmp_path, image_size=32)[1].train.images.shape == (2, 32, 32, 3)
    monkeypatch.setattr(prepare, "MAX_RESIDENT_BYTES", 100)
    assert load(tmp_path, image_size=32)[1].train.images is None


@pytest.mark.parametrize("size", [8, 100])
def test_all_broken_images_are_named_before_training(tmp_path, size):
    write(tmp_path, "train/a/1.png", "train/b/1.png", "test/a/1.png", "test/a/empty.png")
    (tmp_path / "test/a/empty.png").write_bytes(b"")
    Image.effect_noise((64, 64), 50).save(cut := tmp_path / "test/a/cut.jpg")
    cut.write_bytes(cut.read_bytes()[:-900])
    with pytest.raises(InputError, match=r"(?s)2 of 5 images.*cut\.jpg.*empty\.png"):
        load(tmp_path, image_size=size)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    write(tmp_path, "a.png")
    raw = (tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + raw[24:29]
    (tmp_path / "a.png").write_bytes(
        raw[:12] + header + struct.pack(">I", zlib.crc32(header)) + raw[33:]
    )
    with pytest.raises(InputError, match=r"a\.png: over the limit of 150,000,000 pixels"):
        read_image(str(tmp_path / "a.png"), 8)


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        (["1.png"], {}, "holds no data set"),
        (["train_images/1.png", "test_images/1.png"], {}, "look like splits"),
        (["seg_train/a/1.png", "seg_test/b/1.png"], {"dataset": "cifar10"}, "look like splits"),
        (["train/a/1.png", "val/a/1.png", "validation/a/1.png"], {}, "both look like the valid"),
        (["a/train/1.png", "a/test/1.png", "b/1.png"], {}, "Give every class the same splits"),
        (["train/a/1.png", "test/x/1.png", "test/y/1.png"], {}, "none of the training classes"),
        (["a/1.png"], {}, "has one class"),
        (["test/a/1.png", "test/b/1.png"], {}, "no images under train/CLASS/"),
        (["a/1.png", "b/1.png"], {"dataset": "cifar10"}, "2 class folders and cifar10 has 10"),
    ],
)
def test_unusable_folders(tmp_path, files, settings, message):
    write(tmp_path, *files)
    with pytest.raises(InputError, match=re.escape(message)):
        load(tmp_path, **settings)
