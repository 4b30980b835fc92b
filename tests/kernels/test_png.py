"""`decode` gives the pixels of both Pillow and OpenCV, and only if neither would complain."""

import io
import struct
import tracemalloc
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image
from support.loading import assert_same
from support.png_files import flip_bits, insert, join, list_chunks, make_header

from ffcv_bridge.compiler.kernels.png.files import decode


@pytest.fixture
def check_libraries(capfd):
    """Assert that a file is decoded, that both libraries agree, and that libpng prints nothing."""

    def check(content):
        image = Image.open(io.BytesIO(content))
        info = dict(image.info)
        assert_same(decode(content), np.array(image))
        theirs = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
        if image.mode == "P":
            assert_same(theirs[..., ::-1], np.array(image.convert("RGB")))
        else:
            assert_same(decode(np.frombuffer(content, np.uint8), "BGR"), theirs)
        assert image.info == info
        assert capfd.readouterr().err == ""

    return check


def make_photo(height, width, channels=3):
    random = np.random.default_rng(0)
    steps = random.laplace(0, 2, (height, width, channels))
    pixels = (steps.cumsum(0) + steps.cumsum(1)).astype(np.int64).astype(np.uint8)
    pixels[height // 3 : height // 2] = 200
    return pixels


@pytest.mark.parametrize("size", [(1, 1), (32, 32), (333, 501), (20, 70_000)], ids=str)
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_the_files_of_both_libraries_are_decoded(check_libraries, size, channels):
    pixels = make_photo(*size, channels)
    Image.fromarray(pixels[..., 0] if channels == 1 else pixels).save(file := io.BytesIO(), "PNG")

    check_libraries(file.getvalue())
    check_libraries(cv2.imencode(".png", pixels)[1].tobytes())


@pytest.mark.parametrize("depth", [1, 2, 4, 8])
def test_a_palette_image_gives_its_indices(check_libraries, depth):
    check_libraries(join(list_chunks(3, depth, 21, 37)))


def wrap(data, height, width, chunk_size=1 << 16):
    """Return a grey PNG file with this zlib stream."""
    parts = [b"IDAT" + data[at : at + chunk_size] for at in range(0, len(data), chunk_size)]
    return join([make_header(0, 8, height, width), *parts, b"IEND"])


RANDOM = np.random.default_rng(0)
SHAPE = 300, 1000
PIXELS = {
    "literals": RANDOM.laplace(0, 5, SHAPE).astype(np.int8),
    "noise": RANDOM.integers(0, 256, SHAPE),
    "words that never resynchronise": RANDOM.integers(0, 31, SHAPE),
    "words of one bit": RANDOM.random(SHAPE) < 0.01,
    "far matches": np.resize(RANDOM.integers(0, 256, 32_000), SHAPE),
    "short periods": np.arange(SHAPE[1]) % np.arange(1, 1 + SHAPE[0])[:, None],
    "flat": np.zeros(SHAPE),
}
COMPRESSORS = {
    "stored": {"level": 0},
    "fast": {"level": 1},
    "large blocks": {"memLevel": 9},
    "small blocks": {"memLevel": 1},
    "fixed codes": {"strategy": zlib.Z_FIXED},
    "no matches": {"strategy": zlib.Z_HUFFMAN_ONLY},
    "runs": {"strategy": zlib.Z_RLE},
}


@pytest.mark.parametrize("compressor", COMPRESSORS)
@pytest.mark.parametrize("kind", PIXELS)
def test_every_kind_of_stream_is_inflated(kind, compressor):
    pixels = PIXELS[kind].astype(np.uint8)
    rows = np.pad(pixels, [(0, 0), (1, 0)]).tobytes()
    stream = zlib.compressobj(**COMPRESSORS[compressor])
    data = stream.compress(rows[:99_999]) + stream.flush(zlib.Z_SYNC_FLUSH)
    data += stream.compress(rows[99_999:]) + stream.flush()

    assert_same(decode(wrap(data, *SHAPE, chunk_size=777)), pixels)


@pytest.mark.parametrize("chunk_size", [1, 2, 3, 5])
def test_the_checksum_may_be_split_among_chunks(check_libraries, chunk_size):
    check_libraries(wrap(zlib.compress(bytes(range(5)) * 4), 4, 4, chunk_size))


GAMMA = b"gAMA" + (45455).to_bytes(4)
GAMUT = b"cHRM" + struct.pack(">8I", 31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000)
HARMLESS = [GAMMA, GAMUT, b"sRGB\0", b"pHYs" + bytes(9), b"tIME\7\xe8\1\2\3\4\5", b"tEXtTitle\0a"]


@pytest.mark.parametrize("colour_type", [0, 2, 3, 6])
def test_common_metadata_is_accepted(check_libraries, colour_type):
    check_libraries(join(insert(1, *HARMLESS, colour_type=colour_type)))


DECLINED = {
    "transparency": insert(2, b"tRNS\0"),
    "EXIF": insert(1, b"eXIfMM\0*"),
    "profile": insert(1, b"iCCPname\0\0" + zlib.compress(b"a profile")),
    "animation": insert(1, b"acTL" + bytes([0, 0, 0, 1, 0, 0, 0, 0])),
    "text after the data": insert(-1, b"tEXtTitle\0a"),
    "text with no end to its keyword": insert(1, b"tEXt" + b"A" * 80 + b"\0"),
    "too much text": insert(1, *[b"tEXtTitle\0a"] * 1000),
    "gamma twice": insert(1, GAMMA, GAMMA),
    "gamma after the palette": insert(2, GAMMA),
    "gamma of zero": insert(1, b"gAMA" + bytes(4)),
    "invalid gamut": insert(1, b"cHRM" + bytes(32)),
    "invalid intent": insert(1, b"sRGB\4"),
    "invalid time": insert(1, b"tIME" + bytes(7)),
    "grey with a palette": insert(1, b"PLTE\0\0\0", colour_type=0),
    "content in the last chunk": [*list_chunks()[:-1], b"IEND\0"],
    "bytes after the stream": insert(-1, b"IDAT\0"),
    "grey with alpha": list_chunks(4),
    "4-bit grey": list_chunks(0, 4),
    "16-bit grey": list_chunks(0, 16),
}


@pytest.mark.parametrize("case", DECLINED)
def test_a_file_that_a_library_may_treat_differently_is_declined(case):
    assert decode(join(DECLINED[case])) is None


def test_a_window_smaller_than_the_matches_is_declined():
    data = zlib.compress((b"\0" + RANDOM.bytes(999)) * 3)

    assert decode(wrap(data, 3, 999)) is not None
    assert decode(wrap(b"\x08\x1d" + data[2:], 3, 999)) is None


def test_any_damage_is_declined():
    content = join(list_chunks(2, height=3, width=30))
    damaged = flip_bits(content) + [content[:size] for size in range(len(content))]

    assert decode(content) is not None
    assert all(decode(file) is None for file in damaged)


def test_an_array_that_is_not_plain_bytes_is_declined():
    content = np.frombuffer(join(list_chunks()), np.uint8)

    assert decode(content[::-1].copy()[::-1]) is None
    assert decode(content.view(np.int8)) is None


def test_pillows_limit_on_pixels_applies(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 9 * 70)

    assert decode(join(list_chunks(height=9, width=70))) is not None
    assert decode(join(list_chunks(height=9, width=71))) is None


@pytest.mark.parametrize("side", [9000, 1_000_000, 2**32 - 1])
def test_a_huge_declared_size_is_declined_before_any_allocation(monkeypatch, side):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    content = wrap(zlib.compress(bytes(100_000)), side, side)

    tracemalloc.start()
    try:
        assert decode(content) is None
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()
