import struct
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from densenet_efficient.app.data import decoding, picture, prepare
from densenet_efficient.app.data.augment import Augmentation
from densenet_efficient.app.data.config import DataConfig
from densenet_efficient.app.data.examples import Examples
from densenet_efficient.app.data.feed import Feed
from densenet_efficient.app.data.images import ImageReader
from densenet_efficient.app.data.workers import worker_count
from densenet_efficient.errors import InputError, RunError

RAMP = np.arange(1024).reshape(32, 32)
CPU = torch.device("cpu")


def write_dicom(path, values, **tags):
    pydicom = pytest.importorskip("pydicom")
    data = pydicom.Dataset()
    data.set_pixel_data(values, tags.pop("kind", "MONOCHROME2"), tags.pop("bits", 16))
    data.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    data.update(tags)
    data.save_as(path, enforce_file_format=True)


def write_colour_png(path, values):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">IIBBBBB", 32, 32, 16, {2: 4, 3: 2}[values.shape[2]], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


def write_tiff(path, values):
    """Pillow writes neither signed 16 bits nor 16-bit colour."""
    body, samples = values.tobytes(), values.size // 1024
    tags = {256: 32, 257: 32, 258: 16, 262: 1 + (samples > 1), 273: 8, 277: samples}
    tags |= {279: len(body), 339: 1 + (values.dtype.kind == "i")}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(body)) + body + directory)


def save(path, values):
    Image.fromarray(values).save(path)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("suffix", "write", "window"),
    [
        (".png", lambda p: save(p, (RAMP * 4).astype("uint16")), (0, 4092)),
        (".tif", lambda p: save(p, (RAMP / 1023 * 1.001).astype("float32")), (0, 1.001)),
        (".tif", lambda p: write_tiff(p, (RAMP - 1000).astype("<i2")), (-1000, 23)),
        (".tif", lambda p: write_tiff(p, np.dstack([RAMP] * 3).astype("<u2")), (0, 1023)),
        (".png", lambda p: write_colour_png(p, np.dstack([RAMP] * 3)), (0, 1023)),
        (".png", lambda p: write_colour_png(p, np.dstack([RAMP, RAMP * 0 + 65535])), (0, 1023)),
        (
            "",
            lambda p: write_dicom(p, RAMP.astype("int16"), RescaleSlope=2, RescaleIntercept=-1024),
            (-1024, 1022),
        ),
        (
            ".dcm",
            lambda p: write_dicom(p, (4095 - RAMP).astype("uint16"), kind="MONOCHROME1", bits=12),
            (0, 1023),
        ),
    ],
)
def test_every_level_reaches_the_network(tmp_path, monkeypatch, suffix, write, window, streamed):
    for name in "ab":
        (tmp_path / name).mkdir()
        write(tmp_path / name / f"scan{suffix}")
    if streamed:
        monkeypatch.setattr(prepare, "MAX_RESIDENT_BYTES", 0)
    config, data = prepare.load_data(DataConfig(data=tmp_path, in_channels=1))
    assert config.window == pytest.approx(window)
    feed = Feed(data.reader, config.mean, config.std, CPU, 0)
    for _ in range(2):  # feeding must not change the images that are held
        ((inputs, _),) = feed.batches(data.train, [torch.tensor([0])])
        assert inputs.shape == (1, 1, 32, 32) and len(inputs.unique()) == 1024
        np.testing.assert_allclose(inputs[0, 0], (RAMP - RAMP.mean()) / RAMP.std(), atol=1e-4)


def test_one_window_from_the_training_split_serves_all(tmp_path):
    for name, value in {"train/a": 100, "train/b": 300, "test/a": 200, "test/b": 250}.items():
        (tmp_path / name).mkdir(parents=True)
        save(tmp_path / name / "x.png", np.full((4, 4), value, "uint16"))
    config, data = prepare.load_data(DataConfig(data=tmp_path))
    assert config.window == (100, 300)
    assert data.test.images[:, 0, 0, 0].tolist() == pytest.approx([127.5, 191.25])
    _, data = prepare.load_data(DataConfig(data=tmp_path, window="-200,4900"))
    assert data.test.images[:, 0, 0, 0].tolist() == pytest.approx([20, 22.5])


@pytest.mark.parametrize("slope", [{"RescaleSlope": 1}, {"RescaleSlope": None}, {}])
@pytest.mark.parametrize("place", ["", "Shared", "PerFrame"])
def test_a_dicom_rescale_is_found_wherever_it_is_kept(tmp_path, place, slope):
    tags = {"RescaleIntercept": -1000, **slope}
    if place:
        group, rescale = (pytest.importorskip("pydicom").Dataset() for _ in range(2))
        rescale.update(tags)
        group.PixelValueTransformationSequence = [rescale]
        tags = {f"{place}FunctionalGroupsSequence": [group]}
    write_dicom(tmp_path / "a.dcm", RAMP.astype("uint16"), **tags)
    np.testing.assert_array_equal(decoded(tmp_path / "a.dcm"), RAMP - 1000)


def test_a_dicom_series_in_one_file_is_refused(tmp_path):
    write_dicom(tmp_path / "a.dcm", np.zeros((3, 4, 4), "uint16"))
    with pytest.raises(InputError, match=r"a\.dcm: it has 3 frames"):
        ImageReader(4).read(str(tmp_path / "a.dcm"))


@pytest.mark.parametrize(
    ("fit", "expected"),
    [
        ("crop", [[100] * 4] * 4),
        ("stretch", [[202, 105, 100, 100]] * 4),
        ("pad", [[0] * 4, *[[202, 105, 100, 100]] * 2, [0] * 4]),
    ],
)
def test_pad_and_stretch_keep_the_edges(tmp_path, fit, expected):
    pixels = np.full((200, 400), 100, "uint8")
    pixels[:, :75] = 250
    save(tmp_path / "a.png", pixels)
    found = ImageReader(4, 1, fit).read(str(tmp_path / "a.png"))[..., 0]
    np.testing.assert_allclose(found, expected, atol=1)


@pytest.mark.parametrize(("flip", "vertical"), [(False, False), (True, False), (True, True)])
def test_gentle_augmentation_keeps_a_corner_in_view(flip, vertical):
    images = torch.zeros(200, 32, 32, 1, dtype=torch.uint8)
    images[:, :3, :3] = 255
    augment = Augmentation(200, torch.Generator().manual_seed(0), flip, True, vertical)
    feed = Feed(ImageReader(32, 1), [0.0], [1.0], CPU, 0)
    ((inputs, _),) = feed.batches(
        Examples(torch.zeros(200), images=images), [torch.arange(200)], augment
    )
    assert inputs.sum((1, 2, 3)).min() > 4.5  # of 9, shrunk by up to a third
    places = {divmod(int(image.argmax()), 32) for image in inputs}
    assert len(places) > 8
    corners = {(row > 15, column > 15) for row, column in places}
    assert corners == {(down, across) for down in (0, vertical) for across in (0, flip)}


def load(root, *images, **flags):
    """Each is an array, or writes a file to the path that it is given."""
    for index, image in enumerate(images):
        (path := root / "ab"[index % 2] / f"{index}.png").parent.mkdir(exist_ok=True)
        image(path) if callable(image) else save(path, image)
    return prepare.load_data(DataConfig(data=root, **flags))


def test_by_default_the_whole_image_is_kept(tmp_path):
    wide = np.random.default_rng(0).integers(256, size=(2, 4, 12), dtype="uint8")
    _, data = load(tmp_path, *wide)
    np.testing.assert_array_equal(data.train.images[:, 4:8, :, 0], wide)


@pytest.mark.parametrize("outlier", [60000, -60000])
def test_a_few_hot_or_dead_pixels_do_not_set_the_window(tmp_path, outlier):
    spoilt = RAMP.astype("float32")
    spoilt[5, :4] = outlier
    images = (lambda path, x=x: tifffile.imwrite(path, x) for x in (RAMP.astype("f4"), spoilt))
    low, high = load(tmp_path, *images)[0].window
    assert -300 < low <= 0 and 1023 <= high < 1300


def test_dicom_files_of_two_depths_stop_the_run(tmp_path):
    images = (
        lambda path, n=n: write_dicom(path, (RAMP << n).astype("u2"), bits=12 + n) for n in (0, 2)
    )
    with pytest.raises(InputError, match=r"store 12, 14 bits.*--window image"):
        load(tmp_path, *images)


@pytest.mark.parametrize("shifts", [(0, 2), (4, 6)])
def test_depths_two_bits_apart_stop_the_run_but_a_spread_of_ranges_does_not(tmp_path, shifts):
    images = [(RAMP << shift).astype("uint16") for shift in shifts]
    with pytest.raises(InputError, match="--window image"):
        load(tmp_path, *images)
    assert len(load(tmp_path, *images, images[1] // 2)[1].train) == 3


def test_an_image_that_the_window_makes_blank_stops_the_run(tmp_path):
    bright = (RAMP + 9000).astype("uint16")
    bright[:8] = 0  # a black border is inside the window
    with pytest.raises(InputError, match=r"1\.png: its values, 0 to 10015, are nearly blank"):
        load(tmp_path, RAMP.astype("uint16"), bright, window="0,1023")


@pytest.mark.parametrize(
    ("kind", "dtype"), [("TIFF", "u1"), ("TIFF", "u2"), ("GIF", "u1"), ("PNG", "u1")]
)
def test_a_stack_is_refused_unless_its_first_page_is_asked_for(tmp_path, kind, dtype):
    first, second = (Image.fromarray((x // 4).astype(dtype)) for x in (RAMP, RAMP.T))
    images = [
        np.asarray(second),
        lambda x: first.save(x, kind, save_all=True, append_images=[second]),
    ]
    with pytest.raises(InputError, match="--first_page"):
        load(tmp_path, *images)
    _, data = load(tmp_path, *images, first_page=True)
    np.testing.assert_allclose(data.train.images[1, ..., 0], RAMP // 4, atol=1e-3)


def test_a_thumbnail_or_a_phones_second_frame_makes_no_stack(tmp_path):
    image = Image.fromarray((RAMP // 4).astype("uint8"))
    more = {"save_all": True, "append_images": [image.resize((8, 8))]}
    images = (lambda path, kind=kind: image.save(path, kind, **more) for kind in ("TIFF", "MPO"))
    assert len(load(tmp_path, *images)[1].train) == 2


@pytest.mark.parametrize(("alpha", "background"), [(RAMP // 4, "black"), (0 * RAMP, "none")])
def test_transparency_that_hides_an_image_stops_the_run(tmp_path, alpha, background):
    colour = RAMP // 4 if background == "none" else 0 * RAMP + 255
    images = [np.dstack([colour, alpha]).astype("uint8"), (RAMP.T // 4).astype("uint8")]
    with pytest.raises(InputError, match=r"0\.png: its transparency.*--background"):
        load(tmp_path, *images)
    _, data = load(tmp_path, *images, background=background)
    np.testing.assert_array_equal(data.train.images[0, ..., 0], RAMP // 4)


def test_a_large_jpeg_has_one_digest_at_every_image_size(tmp_path):
    photo = Image.effect_noise((600, 600), 60)
    images = [
        lambda path: photo.save(path, "JPEG"),
        lambda path: photo.rotate(90).save(path, "JPEG"),
    ]
    small, large = (load(tmp_path, *images, image_size=size)[1] for size in (8, 100))
    assert torch.equal(small.train.digests, large.train.digests)
    np.testing.assert_array_equal(small.train.images[0], small.reader.read(small.train.paths[0]))


def test_decoding_keeps_to_its_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(picture, "BUDGET_BYTES", 1000)
    save(tmp_path / "a.png", np.zeros((20, 20, 3), "uint8"))
    with pytest.raises(InputError, match=r"a\.png: decoding its 20x20 pixels takes"):
        ImageReader(4).read(str(tmp_path / "a.png"))
    assert worker_count(None, 600) == 1 and worker_count(4, 600) == 4

    budget, entered = picture.Budget(), threading.Event()

    def second():
        with budget.hold(600):
            entered.set()

    with budget.hold(600):
        threading.Thread(target=second).start()
        assert not entered.wait(0.05)
    assert entered.wait(60)


def test_running_out_of_memory_in_a_decoder_names_the_file(tmp_path, monkeypatch):
    save(tmp_path / "a.png", np.zeros((4, 4), "uint8"))
    monkeypatch.setattr(decoding._Ordinary, "load", lambda _: np.empty(2**60, "uint8"))
    with pytest.raises(RunError, match=r"out of memory while decoding .*a\.png"):
        ImageReader(4).read(str(tmp_path / "a.png"))


def decoded(path):
    with decoding.open_picture(str(path)) as image:
        return image.load().squeeze()


@pytest.mark.parametrize("window", [None, (0, 4095), "image"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_the_same_pixels_read_alike_in_any_format(tmp_path, dtype, window):
    values = (RAMP // 5).astype(dtype)
    save(tmp_path / "a.png", values)
    tifffile.imwrite(tmp_path / "a.tif", values)
    write_dicom(tmp_path / "a.dcm", values, bits=8 * values.itemsize)
    first, *others = (ImageReader(16, window=window).read(str(x)) for x in tmp_path.iterdir())
    assert first.any() and all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize("compression", [None, "zlib", "lzw"])
@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize(
    "values",
    [(RAMP - 500).astype("int16"), (RAMP / 8).astype("float32"), (RAMP << 22).astype("uint32")],
)
def test_a_deep_tiff_however_it_is_saved(tmp_path, values, byteorder, compression):
    tifffile.imwrite(tmp_path / "a.tif", values, byteorder=byteorder, compression=compression)
    np.testing.assert_array_equal(decoded(tmp_path / "a.tif"), values)


def test_a_planar_colour_tiff(tmp_path):
    planes = np.stack([RAMP, 60 * RAMP, RAMP.T]).astype("uint16")
    tifffile.imwrite(tmp_path / "a.tif", planes, photometric="rgb", planarconfig="separate")
    np.testing.assert_array_equal(decoded(tmp_path / "a.tif"), np.moveaxis(planes, 0, 2))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_as_pillow_turns_a_shallow_one(tmp_path, orientation):
    for dtype in ("uint8", "uint16"):
        values = RAMP[:4, :6].astype(dtype)
        tifffile.imwrite(tmp_path / f"{dtype}.tif", values, extratags=[(274, 3, 1, orientation)])
    np.testing.assert_array_equal(*map(decoded, tmp_path.iterdir()))


@pytest.mark.filterwarnings("ignore:Expected explicit VR")
@pytest.mark.parametrize("name", ["image_dfl.dcm", "SC_rgb_jpeg.dcm"])
def test_pydicoms_deflated_and_mislabelled_samples(name):
    pydicom = pytest.importorskip("pydicom")
    path = Path(pydicom.__file__).parent / "data/test_files" / name
    np.testing.assert_array_equal(decoded(path), pydicom.dcmread(path).pixel_array)


@pytest.mark.parametrize("scale", [1, 256, 257])
def test_a_dicom_palette_whichever_byte_holds_it(tmp_path, scale):
    tags, values = {}, (RAMP // 4).astype("uint8")
    for colour in ("Red", "Green", "Blue"):
        tags[f"{colour}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        entries = (255 - np.arange(256)) * scale
        tags[f"{colour}PaletteColorLookupTableData"] = entries.astype("<u2").tobytes()
    write_dicom(tmp_path / "a.dcm", values, kind="PALETTE COLOR", bits=8, **tags)
    np.testing.assert_array_equal(decoded(tmp_path / "a.dcm"), np.dstack([255 - values] * 3))


def test_monochrome1_is_inverted_after_the_modality_table(tmp_path):
    table, entries = pytest.importorskip("pydicom").Dataset(), np.arange(1024) ** 2 // 16
    table.add_new("LUTDescriptor", "US", [1024, 0, 16])
    table.add_new("LUTData", "OW", entries.astype("<u2").tobytes())
    tags = {"kind": "MONOCHROME1", "bits": 10, "ModalityLUTSequence": [table]}
    write_dicom(tmp_path / "a.dcm", RAMP.astype("uint16"), **tags)
    np.testing.assert_array_equal(decoded(tmp_path / "a.dcm"), 65535 - entries[RAMP])


def test_each_images_own_window_evens_out_depths(tmp_path):
    for name, scale in {"a": 1, "b": 64}.items():
        (tmp_path / name).mkdir()
        save(tmp_path / name / "x.png", (RAMP * scale).astype("uint16"))
    with pytest.raises(InputError, match="--window image"):
        prepare.load_data(DataConfig(data=tmp_path))
    config, data = prepare.load_data(DataConfig(data=tmp_path, window="image", in_channels=1))
    assert config.window == "image" and not any("grey levels" in x for x in data.warnings)
    np.testing.assert_allclose(data.train.images[..., 0], [RAMP * 255 / 1023] * 2, atol=1e-3)


def test_volumes_are_told_where_to_go(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/scan.nii.gz").write_bytes(b"")
    (tmp_path / "t.csv").write_text("file,label\na/scan.nii.gz,a\na/scan.nii.gz,b\n")
    for data in (tmp_path, tmp_path / "t.csv", tmp_path / "a/scan.nii.gz"):
        with pytest.raises(InputError, match=r"the trainer is 2D.*MONAI"):
            prepare.load_data(DataConfig(data=data))


def test_a_signed_tiff_of_8_bits_keeps_its_order(tmp_path):
    values = np.array([[-128, -3], [0, 127]], np.int8)
    Image.fromarray(values.view(np.uint8)).save(tmp_path / "a.tif", tiffinfo={339: 2})
    assert ImageReader(2, 1).read(str(tmp_path / "a.tif")).flatten().tolist() == [0, 125, 128, 255]
