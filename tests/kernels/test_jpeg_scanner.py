"""The scanner that finds a JPEG's blocks from guessed starts, and the files that it vouches for."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image
from support.jpeg_writer import COMPONENTS, END_OF_BLOCK, SIXTEEN_ZEROS, Code, write_jpeg

from ffcv_bridge.compiler.kernels.jpeg import _jpeg
from ffcv_bridge.compiler.kernels.jpeg.files import Scanned, decode, decode_image, scan
from ffcv_bridge.compiler.kernels.jpeg.native import compute_checksum, make_seek_table

pytestmark = pytest.mark.skipif(
    not _jpeg.VECTOR_BITS, reason="libjpeg-turbo decodes all on this processor"
)
each_sampling = pytest.mark.parametrize("sampling", ["4:2:0", "4:2:2", "4:4:4"])


def compress(pixels, mode="RGB", **options):
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def draw_noise(height, width, seed=0):
    noise = np.random.default_rng(seed).normal(128, 25, (height, width, 3))
    return noise.clip(0, 255).astype(np.uint8)


def open_in_pillow(content):
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))


def assert_equals_pillow(content):
    expected = open_in_pillow(content)
    assert np.array_equal(decode(content), expected)
    assert np.array_equal(decode(scan(content)), expected)


PHOTO = compress(draw_noise(120, 170), quality=90)


@pytest.mark.parametrize("convert", [bytes, lambda content: np.frombuffer(content, np.uint8)])
def test_whole_images_equal_those_of_pillow_and_opencv(convert):
    content = convert(PHOTO)
    image = Image.open(io.BytesIO(PHOTO))

    assert np.array_equal(decode(content, "RGB"), image)
    assert np.array_equal(decode(content, "RGBX"), image.convert("RGBA"))
    assert np.array_equal(decode(content, "BGR"), cv2.imdecode(np.frombuffer(PHOTO, np.uint8), 1))
    assert decode_image(content) == Image.fromarray(np.asarray(image))


def test_a_scan_is_the_file_and_then_its_densest_table():
    memory, length, size = scan(PHOTO)

    assert (length, size) == (len(PHOTO), (120, 170))
    assert memory.tobytes() == PHOTO + make_seek_table(PHOTO, 120, 170, 1 << 20)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        PHOTO[:-2],
        PHOTO[:-99] + PHOTO[-2:],
        compress(draw_noise(20, 20), "L"),
        compress(draw_noise(20, 20), "CMYK"),
        compress(draw_noise(20, 20), progressive=True),
        PHOTO.replace(b"\x08\x00\x78\x00\xaa", b"\x08\xff\x00\xff\x00"),
    ],
    ids=["empty", "no end", "short", "grey", "CMYK", "progressive", "a huge false size"],
)
def test_other_files_are_declined(content):
    assert (scan(content), decode(content), decode_image(content)) == (None, None, None)


def test_a_scanned_jpeg_may_be_grey_and_lack_a_table_but_must_have_its_size():
    content = compress(draw_noise(20, 30), "L")
    memory = np.frombuffer(content, np.uint8)

    assert np.array_equal(decode(Scanned(memory, len(content), (20, 30))), open_in_pillow(content))
    assert decode(Scanned(memory, len(content), (30, 20))) is None
    assert decode(Scanned(memory, len(content) + 1, (20, 30))) is None


@each_sampling
@pytest.mark.parametrize("interval", [0, 1, 700, 3000])
def test_a_scan_of_many_rounds_equals_pillow(sampling, interval):
    pixels = draw_noise(900, 1100)
    content = compress(pixels, quality=95, subsampling=sampling, restart_marker_blocks=interval)

    assert len(content) > 4 << 17
    assert_equals_pillow(content)


@each_sampling
@pytest.mark.parametrize("period", [1, 8, 16, 48])
@pytest.mark.parametrize("optimize", [False, True])
def test_flat_and_periodic_images_equal_pillow(sampling, period, optimize):
    pixels = np.tile(draw_noise(period, period), (672 // period, 816 // period, 1))

    assert_equals_pillow(compress(pixels, subsampling=sampling, optimize=optimize))


def test_a_scan_that_never_resynchronises_equals_pillow():
    """All components share one code and every block is a byte, so a guess keeps its wrong place."""
    dc = Code({1: 3})
    ac = Code({END_OF_BLOCK: 4})
    steps = np.random.default_rng(0).integers(0, 2, (15_000, 1, 6))
    blocks = [dc.write(1, value) + ac.write(END_OF_BLOCK) for value in range(2)]
    pairs = np.concatenate([steps, 1 - steps], 1).reshape(-1, 6).tolist()
    mcus = ["".join(blocks[step] for step in mcu) for mcu in pairs]

    assert_equals_pillow(write_jpeg(mcus, 100, "4:2:0", [(dc, ac)] * 3))


def draw_code(symbols, rng):
    """Return a code whose lengths are anything from 1 to 16, and which may leave much unused."""
    lengths = {}
    room = (1 << 16) - 1 - len(symbols)
    shortest = rng.integers(1, 12)
    for symbol in rng.permutation(symbols).tolist():
        length = min(shortest + rng.geometric(0.25) - 1, 16)
        while (1 << 16 - length) - 1 > room:
            length += 1
        room -= (1 << 16 - length) - 1
        lengths[symbol] = int(length)
    return Code(lengths)


def draw_block(dc, ac, rng):
    bits = dc.write(dc.symbols[rng.integers(len(dc.symbols))], int(rng.integers(8)))
    index = 0
    stop = rng.choice([0, 9, 62, 63, 63])
    for draw, value in zip(rng.geometric(0.2, 200), rng.integers(0, 256, 200), strict=True):
        symbol = ac.symbols[(draw - 1) % len(ac.symbols)]
        if symbol != END_OF_BLOCK and index + (symbol >> 4) < stop:
            bits += ac.write(symbol, int(value))
            index += (symbol >> 4) + 1
    return bits if index == 63 else bits + ac.write(END_OF_BLOCK)


@pytest.mark.parametrize("seed", range(24))
def test_arbitrary_codes_equal_pillow(seed):
    rng = np.random.default_rng(seed)
    sampling = ["4:2:0", "4:2:2", "4:4:4"][seed % 3]
    runs = [0, 0, 0, 1, 2, 7, 15]
    values = {16 * run + int(size) for run in runs for size in rng.integers(1, 8, 3)}
    symbols = [END_OF_BLOCK, SIXTEEN_ZEROS, *values]
    codes = [(draw_code(range(4), rng), draw_code(symbols, rng)) for _ in range(3)]
    blocks = [[draw_block(*pair, rng) for _ in range(60)] for pair in codes]
    mcus = [
        "".join(blocks[component][rng.integers(60)] for component in COMPONENTS[sampling])
        for _ in range(20 * rng.choice([1, 10, 40]))
    ]

    assert_equals_pillow(write_jpeg(mcus, 20, sampling, codes, int(rng.choice([0, 0, 5, 90]))))


DC = Code({0: 1, 15: 2})
AC = Code({0x01: 1, END_OF_BLOCK: 2, SIXTEEN_ZEROS: 3, 0x10: 4, 0x11: 5, 0x20: 13})
SOUND = DC.write(0) + AC.write(0x01, 1) * 40 + AC.write(END_OF_BLOCK)
FAULTY = {
    "no DC code": "11" + SOUND,
    "no AC code": DC.write(0) + "1" * 16,
    "a short code for a run of blocks": DC.write(0) + AC.write(0x01) + AC.write(0x10),
    "a long code for a run of blocks": DC.write(0) + AC.write(0x20),
    "a value past the block": DC.write(0) + AC.write(0x01) * 62 + AC.write(0x11),
    "zeros past the block": DC.write(0) + AC.write(SIXTEEN_ZEROS) * 4,
    "a DC value past 16 bits": DC.write(15, 32767) + AC.write(END_OF_BLOCK),
}


@pytest.mark.parametrize("name", FAULTY)
@pytest.mark.parametrize("interval", [0, 50])
def test_a_fault_is_found_wherever_it_is(name, interval):
    def write(position):
        mcus = [SOUND * 3] * 400
        mcus[position : position + 2] = [FAULTY[name] + SOUND * 2] * 2
        return write_jpeg(mcus[:400], 20, "4:4:4", [(DC, AC)] * 3, interval)

    assert scan(write(400)) is not None
    assert [position for position in range(0, 400, 2) if scan(write(position))] == []


def test_a_changed_file_is_vouched_for_only_with_pillows_pixels():
    rng = np.random.default_rng(0)
    vouched = 0
    for position in rng.integers(PHOTO.index(b"\xff\xda") + 14, len(PHOTO), 400):
        content = bytearray(PHOTO)
        content[position] ^= 1 << rng.integers(8)
        if (pixels := decode(bytes(content))) is not None:
            assert np.array_equal(pixels, open_in_pillow(content))
            vouched += 1

    assert 100 < vouched < 400


def test_tables_keep_the_bytes_of_index_version_1():
    dc = Code({0: 2, 3: 1})
    ac = Code({END_OF_BLOCK: 2, 0x08: 1})
    blocks = [dc.write(3, n) + ac.write(0x08, 255) * n + ac.write(END_OF_BLOCK) for n in range(8)]
    mcus = ["".join(blocks[(n * n + place) % 8] for place in range(6)) for n in range(120)]
    content = write_jpeg(mcus, 12, "4:2:0", [(dc, ac)] * 3, interval=7)

    tables = [make_seek_table(content, 160, 192, capacity) for capacity in (200, 2000)]

    assert list(map(compute_checksum, tables)) == [0x434B848A187550D5, 0xF63FDF50C21A32A9]
