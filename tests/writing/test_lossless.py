"""By default, `write` stores an image's exact values or refuses it."""

import io
import struct
import warnings

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support.datasets import encode, make_noise
from support.image_files import make_deep_png, make_deep_pnm, make_lossless_jpeg, make_tiff
from support.scenes import to_file
from support.stored import list_types, read_bytes, read_values
from torchvision.datasets import ImageFolder

from ffcv_bridge import DataError, Dataset, write
from ffcv_bridge.beton.reading.files import parse_image
from ffcv_bridge.cli import main

PIXELS = make_noise(9, 14)
PHOTO = Image.fromarray(PIXELS)
DEEP = np.random.default_rng(0).integers(1 << 12, size=(9, 14, 3), dtype=np.uint16)
RGBA = np.dstack([PIXELS, PIXELS[..., 0]])
TURNED = Image.Exif()
TURNED[0x0112] = 6


def save(image, format="PNG"):
    return to_file(image, format).tobytes()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.beton"


FILES = {
    "png": save(PHOTO),
    "opaque": save(PHOTO.convert("RGBA")),
    "palette": save(PHOTO.quantize()),
    "webp": save(PHOTO, "WEBP"),
    "lossless jpeg": make_lossless_jpeg(PIXELS),
    "cmyk jpeg": encode(PIXELS, "CMYK"),
    "turned jpeg": encode(PIXELS, exif=TURNED),
}


@pytest.mark.parametrize("content", FILES.values(), ids=FILES)
def test_a_file_that_is_not_copied_keeps_its_pixels(path, content):
    written = write([content], path)

    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")
    assert (read_bytes(path), written.uncompressed) == ([expected.tobytes()], 1)


def test_images_in_memory_keep_their_pixels_unless_quality_asks_for_jpeg(path):
    tensor = torch.from_numpy(PIXELS).permute(2, 0, 1) / 255
    images = [PHOTO, PIXELS, tensor, tensor.half(), PIXELS.astype(np.int64)]

    write(images, path)
    assert read_bytes(path) == [PIXELS.tobytes()] * 5

    write(images, path, quality=90)
    assert read_bytes(path) == [encode(PIXELS)] * 5


def test_shrinking_compresses_only_what_was_a_jpeg(path):
    write([save(PHOTO), encode(PIXELS)], path, max_side=7)

    lossless, jpeg = read_bytes(path)
    assert lossless == PHOTO.resize((7, 5), Image.Resampling.LANCZOS).tobytes()
    assert Image.open(io.BytesIO(jpeg)).size == (7, 5)


WIDER = {
    "grey png": (make_deep_png(DEEP[..., :1]), DEEP[..., :1]),
    "bright png": (make_deep_png(DEEP[..., :1] << 4), DEEP[..., :1] << 4),
    "pgm": (make_deep_pnm(DEEP[..., 0]), DEEP[..., :1]),
    "colour tiff": (make_tiff(DEEP), DEEP),
    "float tiff": (
        save(Image.fromarray(DEEP[..., 0] / np.float32(4096)), "TIFF"),
        DEEP[..., :1] / 4096,
    ),
    "alpha": (save(Image.fromarray(RGBA)), RGBA),
}


@pytest.mark.parametrize(("content", "values"), WIDER.values(), ids=WIDER)
def test_a_file_that_rgb_cannot_hold_is_refused_with_remedies_that_work(path, content, values):
    with pytest.raises(ValueError, match=r"Sample 0 .*keep_original=True.*to_rgb=True"):
        write([content], path, on_error="skip")

    assert write([content], path, to_rgb=True).uncompressed == 1
    write([content], path, keep_original=True)
    np.testing.assert_array_equal(np.atleast_3d(parse_image(None, *read_bytes(path))), values)


@pytest.mark.parametrize(
    "array", [DEEP, DEEP.astype(">u2"), DEEP / 4096, DEEP / 2e7, DEEP / 9, RGBA]
)
def test_an_array_that_rgb_cannot_hold_is_refused_or_kept(path, array):
    with pytest.raises(ValueError, match="keep_original=True"):
        write([array], path)

    write([array], path, keep_original=True)
    np.testing.assert_array_equal(read_values(path, "image")[0], array)


def test_asking_for_jpeg_does_not_blacken_twelve_bits(path):
    assert write([RGBA, DEEP / 4096], path, quality=90).samples == 2
    with pytest.raises(ValueError, match="16-bit values up to 4,0"):
        write([DEEP], path, quality=90)


def test_class_folders_lose_alpha_as_in_image_folder_unless_they_are_kept(tmp_path, path, capsys):
    (folder := tmp_path / "in/a").mkdir(parents=True)
    Image.fromarray(RGBA).save(folder / "0.png")
    for source in (folder.parent, ImageFolder(folder.parent)):
        write(source, path)
        assert read_bytes(path) == [ImageFolder(folder.parent)[0][0].tobytes()]

    Image.fromarray(DEEP[..., 0]).save(folder / "1.png")
    command = ["write", str(folder.parent), str(path)]
    assert main(command) == 1
    assert "Pass --keep-original" in capsys.readouterr().err
    assert main([*command, "--to-rgb"]) == 0
    with warnings.catch_warnings(action="ignore"):
        assert main([*command, "--keep-original"]) == 0

    assert list_types(path) == {"image": "Bytes", "label": "Int"}
    np.testing.assert_equal([np.array(image) for image, _ in Dataset(path)], [RGBA, DEEP[..., 0]])


def test_the_size_of_a_large_uncompressed_dataset_is_told_early(path):
    class Large:
        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            assert index < 100
            return np.zeros((100, 100, 3), np.uint8)

    with (
        warnings.catch_warnings(action="error"),
        pytest.raises(UserWarning, match=r"about 3\.00GB for 100,000 samples.*quality=90"),
    ):
        write(Large(), path, num_workers=1)


def test_a_jpeg_that_is_too_large_to_load_is_refused(path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    small = encode(PIXELS)
    large = small.replace(struct.pack(">BHH", 8, 9, 14), struct.pack(">BHH", 8, 16_000, 16_000))

    with pytest.raises(DataError, match="16000 x 16000 is more than the 250,000,000 pixels"):
        write([large], path)
