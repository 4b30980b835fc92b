"""Formats, depths and Pillow settings that `write` and `Decode` must both get right."""

import os
import socket

import numpy as np
import pytest
from PIL import Image, ImageFile, features
from support.image_files import make_deep_png, make_deep_pnm, make_packed_bmp, make_tiff
from support.loading import assert_same
from support.scenes import to_file
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from ffcv_bridge import DataError, write
from ffcv_bridge.beton.reading.files import parse_image
from ffcv_bridge.beton.reading.storage import Storage

DEEP = np.random.default_rng(0).integers(1 << 16, size=(9, 14, 4), dtype=np.uint16)
RGB = DEEP[..., :3]
GREY = DEEP[..., 0]
PHOTO = Image.fromarray((RGB >> 8).astype(np.uint8))


def save_all(tmp_path, contents):
    (folder := tmp_path / "in/a").mkdir(parents=True)
    for number, content in enumerate(contents):
        (folder / f"{number}.png").write_bytes(content)
    return folder.parent


def write_raw(source, tmp_path, **options):
    """Return the stored images."""
    written = write(source, path := tmp_path / "out.beton", raw=True, **options)
    field = Storage(str(path), {}, True).fields["image"]
    contents = map(field.read_bytes, range(written.samples))
    return [np.frombuffer(content, np.uint8).reshape(RGB.shape) for content in contents]


TRUE_VALUES = {
    "png_rgba": (make_deep_png(DEEP), DEEP),
    "png_transparent_colour": (make_deep_png(RGB, RGB[0, 0].astype(">u2").tobytes()), RGB),
    "png_grey_alpha": (make_deep_png(DEEP[..., :2]), DEEP[..., [0, 0, 0, 1]]),
    "tiff_tiled": (make_tiff(RGB, tile=(16, 16), byteorder=">", compression="zlib"), RGB),
    "tiff_alpha": (make_tiff(DEEP, extrasamples=["unassalpha"]), DEEP),
    "tiff_unspecified_channel": (make_tiff(DEEP, extrasamples=["unspecified"]), RGB),
    "png_rgb": (make_deep_png(RGB), RGB),
    "tiff_strips": (make_tiff(RGB, rowsperstrip=2, byteorder=">"), RGB),
    "tiff_predictor": (make_tiff(RGB, compression="zlib", predictor=True), RGB),
    "ppm_as_text": (b"P3 14 9 65535 # Notes\n" + " ".join(map(str, RGB.flat)).encode(), RGB),
    "ppm": (make_deep_pnm(RGB), RGB),
    "ppm_10_bits": (make_deep_pnm(RGB >> 6, 1023), np.rint((RGB >> 6) / 1023 * 65535).astype("u2")),
}


@pytest.mark.parametrize(("content", "values"), TRUE_VALUES.values(), ids=TRUE_VALUES)
def test_sixteen_bit_colour_arrives_with_pillows_channels(content, values):
    assert_same(parse_image(None, content), values)


PLANES = RGB.transpose(2, 0, 1)
UNREADABLE = {
    "premultiplied": make_tiff(DEEP, extrasamples=["assocalpha"]),
    "planar": make_tiff(PLANES, planarconfig="separate", compression="zlib"),
    "cmyk": make_tiff(DEEP, "separated"),
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_sixteen_bit_colour_that_cannot_be_read_is_refused_with_a_remedy(kind):
    mode = {"premultiplied": "RGBA", "planar": "RGB", "cmyk": "CMYK"}[kind]

    with pytest.raises(ValueError, match=rf"cannot be read exactly.*Decode\('{mode}'\)"):
        parse_image(None, UNREADABLE[kind])

    last = np.asarray(parse_image(mode, UNREADABLE[kind]))[..., -1]
    assert_same(last, (DEEP[..., len(mode) - 1] >> 8).astype(np.uint8))


def test_planes_that_pillow_misreads_are_refused_in_every_mode(tmp_path):
    content = make_tiff(PLANES, planarconfig="separate")

    with pytest.raises(ValueError, match="separate colour planes"):
        parse_image("RGB", content)
    with pytest.raises(DataError, match="separate colour planes"):
        write_raw(save_all(tmp_path, [content]), tmp_path)


@pytest.mark.parametrize(
    "masks", [(0xF800, 0x7E0, 0x1F), (0x7C00, 0x3E0, 0x1F)], ids=["565", "555"]
)
def test_a_bmp_with_sixteen_bits_a_pixel_spans_the_whole_range(masks):
    expected = np.dstack([(GREY & mask).astype(int) * 255 // mask for mask in masks])

    assert_same(parse_image(None, make_packed_bmp(GREY, masks)), expected.astype(np.uint8))


def test_a_sixteen_bit_pgm_is_scaled_from_a_file_and_from_a_dataset(tmp_path):
    folder = save_all(tmp_path, [make_deep_pnm(GREY)])
    expected = np.dstack([np.rint(GREY / 257).astype(np.uint8)] * 3)

    for source in (folder, ImageFolder(folder, loader=Image.open)):
        assert_same(write_raw(source, tmp_path, to_rgb=True)[0], expected)


@pytest.mark.parametrize("format", ["AVIF", "TGA"])
def test_any_format_of_pillows_is_read(tmp_path, format):
    if format == "AVIF" and "avif" not in features.get_supported_modules():
        pytest.skip("This Pillow has no AVIF")
    folder = save_all(tmp_path, [content := to_file(PHOTO, format).tobytes()])
    expected, _ = ImageFolder(folder, np.array)[0]

    assert_same(parse_image(None, content), expected)
    assert_same(write_raw(folder, tmp_path)[0], expected)


class PlainFile(ImageFile.ImageFile):
    format = "PLAIN"

    def _open(self):
        self._mode = "RGB"
        self._size = PHOTO.size
        self.tile = [("raw", (0, 0, *self.size), 5, ("RGB", 0, 1))]


def test_a_plugin_that_the_program_registers_is_used(tmp_path, monkeypatch):
    folder = save_all(tmp_path, [content := b"PLAIN" + PHOTO.tobytes()])
    with pytest.raises(DataError, match="not an image that Pillow can read"):
        write_raw(folder, tmp_path)
    monkeypatch.setattr(Image, "ID", list(Image.ID))
    monkeypatch.setattr(Image, "OPEN", dict(Image.OPEN))

    Image.register_open("PLAIN", PlainFile, lambda start: start.startswith(b"PLAIN"))

    assert_same(parse_image(None, content), np.array(PHOTO))
    assert_same(write_raw(folder, tmp_path)[0], np.array(PHOTO))


def test_postscript_is_not_run():
    with pytest.raises(ValueError, match="not an image"):
        parse_image(None, to_file(PHOTO, "EPS").tobytes())


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_the_programs_pixel_limit_applies(tmp_path, monkeypatch, format):
    folder = save_all(tmp_path, [content := to_file(PHOTO, format).tobytes()])

    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 50)
    with pytest.raises(DataError, match=r"more than 100 pixels.*MAX_IMAGE_PIXELS"):
        write_raw(folder, tmp_path)
    with pytest.raises(ValueError, match="MAX_IMAGE_PIXELS"):
        parse_image(None, content)

    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.warns(Image.DecompressionBombWarning):
        assert len(write_raw(folder, tmp_path)) == 1


SOURCES = {
    "folder": lambda root: root,
    "class_folder": lambda root: root / "a",
    "image_folder": ImageFolder,
    "transformed": lambda root: ImageFolder(root, np.array),
    "split": lambda root: (
        Subset(ImageFolder(root), [5, 0]) + Subset(ImageFolder(root), [1, 2, 3, 4])
    ),
}


@pytest.mark.parametrize("open_source", SOURCES.values(), ids=SOURCES)
def test_special_files_are_unreadable(tmp_path, monkeypatch, open_source):
    folder = save_all(tmp_path, [to_file(PHOTO).tobytes()])
    monkeypatch.chdir(folder / "a")  # A socket's path must be short.
    os.mkfifo("pipe.jpg")
    os.symlink("nowhere", "broken.jpg")
    os.symlink("loop.jpg", "loop.jpg")
    os.symlink(os.devnull, "device.jpg")
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket.jpg")

    with pytest.raises(DataError, match="cannot be read"):
        write_raw(open_source(folder), tmp_path)
    with pytest.warns(UserWarning, match="left out") as warned:
        (image,) = write_raw(open_source(folder), tmp_path, on_error="skip")

    assert len(warned) == 5
    assert_same(image, np.array(PHOTO))


def test_a_file_that_was_removed_from_an_image_folder_is_an_error(tmp_path):
    dataset = ImageFolder(save_all(tmp_path, [to_file(PHOTO).tobytes()] * 2))
    os.remove(dataset.samples[1][0])

    with pytest.raises(DataError, match=r"1\.png cannot be read: FileNotFoundError"):
        write_raw(dataset, tmp_path)
