"""The PNG decoder gives Pillow's values, and leaves every doubtful file to Pillow."""

import io
import struct
import zlib

import albumentations as A
import numpy as np
import pytest
from PIL import Image
from support import guard_pages
from support.loading import assert_same, load_only
from support.tracing import assert_equal

from ffcv_bridge import Decode, Joint, write
from ffcv_bridge.dataset import png
from ffcv_bridge.dataset.files import parse_image
from ffcv_bridge.ir.samples import to_array
from ffcv_bridge.kernels.png import inflating
from ffcv_bridge.plan.infer import decoding

pytestmark = pytest.mark.slow

CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # By colour type.
FORMATS = [(0, 1), (0, 2), (0, 4), (0, 8), (0, 16), (3, 1), (3, 2), (3, 4), (3, 8)]
FORMATS += [(2, 8), (4, 8), (6, 8)]


@pytest.fixture(params=[inflating.LIBDEFLATE, inflating.ZLIB])
def _each_library(request, monkeypatch):
    try:
        inflater = inflating.Inflater(request.param)
    except OSError:
        pytest.skip(f"{request.param} is not installed")
    monkeypatch.setattr(png, "find_inflater", lambda: inflater)


def list_chunks(colour_type=3, depth=8, height=9, width=70, density=1.0, seed=0):
    """Any bytes are valid rows. With a low `density` most are zero, as in a mask's flat regions."""
    random = np.random.default_rng(seed)
    shape = height, 1 + (width * CHANNELS[colour_type] * depth + 7) // 8
    rows = random.integers(0, 256, shape, np.uint8) * (random.random(shape) < density)
    rows[:, 0] = (np.arange(height) + seed) % 5  # The filters.
    data = zlib.compress(rows.tobytes())
    return [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0),
        *[b"PLTE" + random.bytes(9)] * (colour_type == 3),
        *(b"IDAT" + part for part in (data[:7], b"", data[7:])),
        b"IEND",
    ]


def join(chunks):
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(each) - 4).to_bytes(4) + each + zlib.crc32(each).to_bytes(4) for each in chunks
    )


def decode(files, **settings):
    """Each file and each buffer ends at a guard page, so that an overrun crashes."""
    copies = [guard_pages.allocate(len(each)) for each in files]
    for copy, content in zip(copies, files, strict=True):
        copy[:] = np.frombuffer(content, np.uint8)
    addresses, sizes = [each.ctypes.data for each in copies], list(map(len, files))
    return png.PngDecoder(**settings).decode(addresses, sizes, guard_pages.allocate)


@pytest.mark.usefixtures("_each_library")
@pytest.mark.parametrize(("colour_type", "depth"), FORMATS)
def test_every_format_and_filter_gives_pillows_value(colour_type, depth):
    files = [
        join(list_chunks(colour_type, depth, height, width, density, seed))
        for height, width in [(1, 1), (2, 7), (8, 8), (6, 33), (21, 301)]
        for density in (1, 0.02)
        for seed in range(5)
    ]

    values = decode(files)
    arrays = decode(files, array_mode=Image.open(io.BytesIO(files[0])).mode)

    for number, content in enumerate(files):
        assert_equal(values[number], expected := parse_image(None, content))
        assert_same(arrays[number], to_array(expected))


METADATA = [b"gAMA" + bytes(4), b"pHYs" + bytes(9), b"sRGB\0", b"cHRM" + bytes(32), b"tRNS\0\1"]
METADATA += [b"tEXtSoftware\0a painter", b"tIME" + bytes(7)]


@pytest.mark.parametrize("chunk", METADATA, ids=lambda it: it[:4].decode())
def test_metadata_matters_only_to_a_pil_image(chunk):
    header, palette, *rest = list_chunks()
    content = join([header, palette, chunk, *rest])

    assert_same(decode([content], array_mode="P")[0], to_array(parse_image(None, content)))
    assert not decode([content])


def change_header(offset, value):
    header, *rest = list_chunks()
    return [header[: 4 + offset] + value + header[4 + offset + len(value) :], *rest]


def insert(position, chunk):
    chunks = list_chunks()
    return [*chunks[:position], chunk, *chunks[position:]]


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
    "no data": [*list_chunks()[:2], b"IEND"],
    "unknown filter": [*list_chunks()[:2], b"IDAT" + zlib.compress(b"\5" * 9 * 71), b"IEND"],
}


@pytest.mark.usefixtures("_each_library")
@pytest.mark.parametrize("case", DOUBTFUL)
def test_a_doubtful_file_is_left_to_pillow(case):
    files = [join(list_chunks()), b"GIF89a", join(DOUBTFUL[case]), join(list_chunks())]

    assert decode(files, array_mode="P").keys() == {0, 3}


@pytest.mark.usefixtures("_each_library")
def test_a_damaged_file_is_left_to_pillow_unless_its_pixels_are_intact():
    content = join(list_chunks(depth=2, height=5, width=30))
    flipped = [
        content[:at] + bytes([content[at] ^ 1 << bit]) + content[at + 1 :]
        for at in range(len(content))
        for bit in (0, 3, 7)
    ]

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


@pytest.mark.parametrize(("colour_type", "depth"), [(3, 4), (0, 1)])
def test_a_loader_decodes_masks_without_pillow(tmp_path, monkeypatch, colour_type, depth):
    files = [join(list_chunks(colour_type, depth, seed=seed)) for seed in range(4)]
    records = [{"image": np.zeros((9, 70, 3), np.uint8), "mask": each} for each in files]
    write(records, tmp_path / "masks.beton", fields=["image", "mask"])
    expected = np.stack([np.array(Image.open(io.BytesIO(each)))[:, ::-1] for each in files])
    joint = Joint(A.HorizontalFlip(p=1))
    monkeypatch.setattr(decoding, "parse_image", lambda *_: pytest.fail("Pillow decodes it"))
    pipelines = {"image": [joint.image], "mask": [Decode(), joint.mask]}

    with load_only(tmp_path / "masks.beton", pipelines, 4, num_workers=1) as loader:
        ((_, masks),) = loader

    assert_same(masks, expected.astype(np.uint8))
