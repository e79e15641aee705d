import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from densenet_efficient.app.data.augment import Augmentation, flip_and_crop
from densenet_efficient.app.data.examples import Examples
from densenet_efficient.app.data.feed import Feed
from densenet_efficient.app.data.images import ImageReader
from densenet_efficient.errors import InputError

MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.25, 0.3]


def feed(size, workers=0):
    return Feed(ImageReader(size), MEAN, STD, torch.device("cpu"), workers)


def seeded():
    return torch.Generator().manual_seed(0)


def test_normalise_then_flip_pad_and_crop():
    images = torch.randint(256, (40, 32, 32, 3), dtype=torch.uint8, generator=seeded())
    draws = Augmentation(40, seeded(), flip=True).draws
    plain = ((images / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2)
    torch.testing.assert_close(feed(32).inputs(images), plain)
    batch = feed(32).inputs(images, draws)
    assert batch.is_contiguous(memory_format=torch.channels_last)
    for found, image, (flip, top, left, *_) in zip(batch, plain, draws.tolist()):
        padded = F.pad(image.flip(2) if flip < 0.5 else image, (4, 4, 4, 4))
        top, left = int(top * 9), int(left * 9)
        torch.testing.assert_close(found, padded[:, top : top + 32, left : left + 32])


@pytest.mark.parametrize(("flip", "outcomes"), [(True, 162), (False, 81)])
def test_every_shift_occurs(flip, outcomes):
    image = torch.arange(1.0, 28 * 28 + 1).view(1, 28, 28, 1)
    crops = flip_and_crop(image.expand(2000, -1, -1, -1), Augmentation(2000, seeded(), flip).draws)
    assert len({tuple(row) for row in crops[:, 14, 13:15, 0].tolist()}) == outcomes


@pytest.fixture
def stored(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(6, 16, 16, 3), dtype=np.uint8)
    for index, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    labels = torch.arange(6) % 2
    paths = [str(tmp_path / f"{index}.png") for index in range(6)]
    return Examples(labels, images=torch.from_numpy(images)), Examples(labels, paths)


def test_streamed_batches_equal_resident_ones(stored):
    pieces, draws = (
        [torch.tensor([4, 1, 3]), torch.tensor([0])],
        Augmentation(6, seeded(), True),
    )
    before = torch.get_rng_state()
    resident, streamed = (list(feed(16, 1).batches(kind, pieces, draws)) for kind in stored)
    torch.testing.assert_close(resident, streamed, atol=0, rtol=0)
    assert resident[0][1].tolist() == [0, 1, 1]
    assert torch.equal(torch.get_rng_state(), before)


def test_large_images_are_cropped_only_for_training(stored):
    pieces, draws = [torch.arange(6)], Augmentation(6, seeded(), True)
    (resident, _), (streamed, _) = (next(feed(80).batches(kind, pieces)) for kind in stored)
    torch.testing.assert_close(resident, streamed, atol=0.03, rtol=0)
    augmented, _ = next(feed(80).batches(stored[1], pieces, draws))
    assert augmented.shape == streamed.shape and (augmented - streamed).abs().mean() > 0.3


def test_a_file_that_breaks_mid_run_is_named(stored, tmp_path):
    (tmp_path / "3.png").unlink()
    with pytest.raises(InputError, match=r"^\S+3\.png: broken image"):
        list(feed(16, 1).batches(stored[1], [torch.arange(6)]))
