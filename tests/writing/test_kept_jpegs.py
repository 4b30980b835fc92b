"""`write` keeps the bytes of a JPEG that a Dataset has only opened."""

import io

import numpy as np
import pytest
import torchvision.transforms as T
from PIL import Image, ImageOps
from support.torch_loading import Mapped, encode, list_jpegs, open_photos

from ffcv_bridge import Dataset, compile, write


def write_and_count(source, path, **options):
    """Return how many of the photos' files are in the dataset, byte for byte."""
    write(source, path, **options)
    return sum(file in path.read_bytes() for file in list_jpegs(3))


def assert_holds(path, dataset):
    for (stored, _), (image, _) in zip(Dataset(path), dataset, strict=True):
        assert np.array_equal(stored, image)


KEEPING = {
    "opened": lambda image: image,
    "converted": lambda image: image.convert("RGB"),
    "upright already": lambda image: ImageOps.exif_transpose(image).convert("RGB").copy(),
    "looked at": lambda image: (image.load(), image.getexif(), image.convert("RGB"))[2],
}
CHANGING = {
    "flipped": ImageOps.mirror,
    "grey": lambda image: image.convert("L").convert("RGB"),
    "drawn on": lambda image: image.putpixel((0, 0), (1, 2, 3)) or image.convert("RGB"),
    "warped": lambda image: T.functional.rotate(
        image.convert("RGB"), 9, T.InterpolationMode.BILINEAR
    ),
    "draft": lambda image: image.draft("RGB", (9, 9)) and image.convert("RGB"),
}


@pytest.mark.parametrize("name", [*KEEPING, *CHANGING])
def test_only_an_unchanged_jpeg_keeps_its_bytes(name, tmp_path):
    dataset = open_photos(lambda image: ((KEEPING | CHANGING)[name](image), 1), count=3)

    assert write_and_count(dataset, tmp_path / "a.beton") == 3 * (name in KEEPING)
    assert_holds(tmp_path / "a.beton", dataset)


@pytest.mark.parametrize("wrap", [iter, compile])
@pytest.mark.parametrize(
    "shape", [lambda image: image, lambda image: {"photo": image, "number": 1}]
)
def test_so_does_any_source_and_record(wrap, shape, tmp_path):
    dataset = open_photos(lambda image: shape(image.convert("RGB")), count=3)

    assert write_and_count(wrap(dataset), tmp_path / "a.beton") == 3


def test_an_orientation_that_the_dataset_removed_is_not_applied(tmp_path):
    def load(file):
        image = Image.open(io.BytesIO(file)).convert("RGB")
        image.info.clear()
        return image, 1

    exif = Image.Exif()
    exif[274] = 6
    dataset = Mapped([encode(exif=exif)], load)

    write(dataset, tmp_path / "a.beton", apply_exif=True)

    assert_holds(tmp_path / "a.beton", dataset)
