"""The PNG decoder gives Pillow's values, and leaves every doubtful file to Pillow."""

import io
import zlib
from contextlib import contextmanager

import albumentations as A
import numpy as np
import pytest
from PIL import Image, PngImagePlugin
from support import guard_pages
from support.loading import assert_same, load_only
from support.png_files import flip_bits, insert, join, list_chunks
from support.tracing import assert_equal

from ffcv_bridge import Dataset, Decode, Joint, write
from ffcv_bridge.beton.reading import files as parsers
from ffcv_bridge.compiler.ir.samples import to_array
from ffcv_bridge.compiler.kernels.png import images as png
from ffcv_bridge.loading.plan.infer import decoding

FORMATS = [(0, 1), (0, 2), (0, 4), (0, 8), (0, 16), (3, 1), (3, 2), (3, 4), (3, 8)]
FORMATS += [(2, 8), (4, 8), (6, 8)]


def parse_image(mode, content):
    """Parse a file with Pillow alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parsers, "decode_png", lambda *_: None)
        return parsers.parse_image(mode, content)


@contextmanager
def forbid_pillows_decoder():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PngImagePlugin.PngImageFile, "load", lambda _: pytest.fail("Pillow decodes"))
        yield


def decode(files, **settings):
    """Each file and each buffer ends at a guard page, so that an overrun crashes."""
    copies = [guard_pages.allocate(len(file)) for file in files]
    for copy, content in zip(copies, files, strict=True):
        copy[:] = np.frombuffer(content, np.uint8)
    addresses = [copy.ctypes.data for copy in copies]
    sizes = list(map(len, files))
    return png.PngDecoder(**settings).decode(addresses, sizes, guard_pages.allocate)


@pytest.mark.parametrize("filters", [(0, 2), (0, 1, 2), (4, 2, 1, 0, 4), (0, 1, 2, 3, 4)], ids=str)
@pytest.mark.parametrize(("colour_type", "depth"), FORMATS)
def test_every_format_and_filter_gives_pillows_value(colour_type, depth, filters):
    files = [
        join(list_chunks(colour_type, depth, height, width, density, seed, filters))
        for height, width in [(1, 1), (2, 7), (16, 16), (17, 33), (40, 1), (35, 301)]
        for density in (1, 0.02)
        for seed in range(5)
    ]

    values = decode(files)
    arrays = decode(files, array_mode=Image.open(io.BytesIO(files[0])).mode)

    for number, content in enumerate(files):
        assert_equal(values[number], expected := parse_image(None, content))
        assert_same(arrays[number], to_array(expected))


METADATA = [b"gAMA" + bytes(4), b"pHYs" + bytes(9), b"sRGB\0", b"cHRM" + bytes(32), b"tRNS\0\1"]
METADATA += [b"tEXtSoftware\0a painter", b"tIME" + bytes(7), b"tEXtdate:create\0now"]


@pytest.mark.parametrize("chunk", METADATA, ids=lambda chunk: chunk[:4].decode())
def test_metadata_matters_only_to_a_pil_image(chunk):
    header, palette, *rest = list_chunks()
    content = join([header, palette, chunk, *rest])

    assert_same(decode([content], array_mode="P")[0], to_array(parse_image(None, content)))
    assert not decode([content])


def change_header(offset, value):
    header, *rest = list_chunks()
    return [header[: 4 + offset] + value + header[4 + offset + len(value) :], *rest]


DOUBTFUL = {
    "interlaced": change_header(12, b"\1"),
    "no rows": change_header(4, bytes(4)),
    "too few rows": change_header(4, (10).to_bytes(4)),
    "too many rows": change_header(4, (8).to_bytes(4)),
    "larger than its data can be": change_header(0, (9000).to_bytes(4) * 2),
    "overflowing size": change_header(0, b"\xff" * 8),
    "16-bit colour": list_chunks(2, 16),
    "16-bit palette": list_chunks(3, 16),
    "animated": insert(2, b"acTL" + bytes([0, 0, 0, 1, 0, 0, 0, 0])),
    "text that Pillow takes for a setting": insert(2, b"tEXtinterlace\0yes"),
    "short gamma": insert(2, b"gAMA\0"),
    "second header": insert(2, list_chunks()[0]),
    "interrupted data": insert(3, b"tIME" + bytes(7)),
    "no palette": list_chunks()[:1] + list_chunks()[2:],
    "wider than libpng's limit": list_chunks(depth=1, height=1, width=1_000_001),
    "bytes after the stream": insert(-1, b"IDAT\0"),
    "no data": [*list_chunks()[:2], b"IEND"],
    "unknown filter": [*list_chunks()[:2], b"IDAT" + zlib.compress(b"\5" * 9 * 71), b"IEND"],
}


@pytest.mark.parametrize("case", DOUBTFUL)
def test_a_doubtful_file_is_left_to_pillow(case):
    files = [join(list_chunks()), b"GIF89a", join(DOUBTFUL[case]), join(list_chunks())]

    assert decode(files, array_mode="P").keys() == {0, 3}


def test_a_damaged_file_is_left_to_pillow_unless_its_pixels_are_intact():
    content = join(list_chunks(depth=2, height=5, width=30))
    flipped = flip_bits(content)

    values = decode(flipped)

    assert not decode([content[:size] for size in range(1, len(content))])
    assert values  # Pillow ignores the CRCs of the data, too.
    for number, value in values.items():
        assert_equal(value, parse_image(None, flipped[number]))
        assert_equal(value, parse_image(None, content))


def test_conversions_and_the_programs_settings_are_left_to_pillow(monkeypatch):
    files = [join(list_chunks()), join(list_chunks(0)), join(list_chunks(0, height=10))]

    assert decode(files, mode="L").keys() == {1, 2}
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 9 * 70)
    assert decode(files).keys() == {0, 1}
    monkeypatch.setitem(Image.OPEN, "PNG", (lambda *_: None, None))
    assert not decode(files)


PROFILE = b"iCCPname\0\0" + zlib.compress(b"a profile")
WITH_INFO = {
    "profile": insert(1, PROFILE, colour_type=2),
    "transparent colour": insert(1, b"tRNS" + bytes(6), colour_type=2),
    "alpha": insert(1, b"tEXtcomment\0hello", colour_type=6),
    "palette with alpha": insert(2, b"tRNS\0\7", b"zTXtTitle\0\0" + zlib.compress(b"mask")),
    "one bit": list_chunks(0, 1),
    "16 bits": list_chunks(0, 16),
}


@pytest.mark.filterwarnings("ignore:Palette images with Transparency")
@pytest.mark.parametrize("mode", [None, "RGB", "RGBA", "L"])
@pytest.mark.parametrize("case", WITH_INFO)
def test_pillow_reads_only_the_metadata_of_a_file_that_needs_it(case, mode):
    content = join(WITH_INFO[case])
    expected = parse_image(mode, content)

    with forbid_pillows_decoder():
        value = parsers.parse_image(mode, content)

    assert_equal(value, expected)
    assert getattr(value, "info", None) == getattr(expected, "info", None)


@pytest.mark.parametrize(
    "chunks",
    [
        insert(-1, b"tEXtTitle\0late"),
        insert(-1, b"eXIfMM\0*"),
        insert(2, b"tEXtinterlace\0yes"),
        insert(2, b"acTL" + bytes([0, 0, 0, 2, 0, 0, 0, 0])),
    ],
    ids=["late text", "late EXIF", "a setting", "animated"],
)
def test_pillow_loads_a_file_if_opening_it_does_not_show_everything(chunks):
    content = join(chunks)

    assert png.decode_png(content, Image.open(io.BytesIO(content))) is None


@pytest.mark.parametrize("case", WITH_INFO)
def test_a_dataset_gives_pillows_image_without_its_decoder(tmp_path, case):
    content = join(WITH_INFO[case])
    write([{"label": 0, "picture": content}], tmp_path / "a.beton", fields=["label", "picture"])
    expected = Image.open(io.BytesIO(content))

    with forbid_pillows_decoder():
        image, _ = Dataset(tmp_path / "a.beton")[0]

    assert (image.format, image.mode, image.info) == ("PNG", expected.mode, expected.info)
    assert (image.tobytes(), image.getpalette()) == (expected.tobytes(), expected.getpalette())


@pytest.mark.slow
@pytest.mark.parametrize(("colour_type", "depth"), [(3, 4), (0, 1)])
def test_a_loader_decodes_masks_without_pillow(tmp_path, monkeypatch, colour_type, depth):
    files = [join(list_chunks(colour_type, depth, seed=seed)) for seed in range(4)]
    records = [{"image": np.zeros((9, 70, 3), np.uint8), "mask": file} for file in files]
    write(records, tmp_path / "masks.beton", fields=["image", "mask"])
    expected = np.stack([np.array(Image.open(io.BytesIO(file)))[:, ::-1] for file in files])
    joint = Joint(A.HorizontalFlip(p=1))
    monkeypatch.setattr(decoding, "parse_image", lambda *_: pytest.fail("Pillow decodes it"))
    pipelines = {"image": [joint.image], "mask": [Decode(), joint.mask]}

    with load_only(tmp_path / "masks.beton", pipelines, 4, num_workers=1) as loader:
        ((_, masks),) = loader

    assert_same(masks, expected.astype(np.uint8))
