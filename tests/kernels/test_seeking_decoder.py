"""The C decoder that seeks, its seek tables and the checksum, called through their addresses.

Pixels come from DECODE_SEEKING, which has no fallback, with each width of vector that this
processor has, with a table and without. The data, the table and the output each end at a guard
page.
"""

import ctypes
import io
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from PIL import Image
from support.guard_pages import allocate

from ffcv_bridge.compiler.kernels.jpeg import _jpeg

SAMPLINGS = "4:2:0", "4:2:2", "4:4:4", "grey"
RGB, BGR, RGBX = range(3)
VECTORS = [bits for bits in (128, 256, 512) if bits <= _jpeg.VECTOR_BITS]
SOF, DHT, SOS, DQT, EOI = b"\xff\xc0", b"\xff\xc4", b"\xff\xda", b"\xff\xdb", b"\xff\xd9"

pytestmark = pytest.mark.skipif(not VECTORS, reason="libjpeg-turbo decodes all on this processor")
each_sampling = pytest.mark.parametrize("sampling", SAMPLINGS)


def bind(address, argument_count):
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * argument_count)(address)


decode = bind(_jpeg.DECODE, 13)
decode_seeking = bind(_jpeg.DECODE_SEEKING, 13)
find_seek_points = bind(_jpeg.FIND_SEEK_POINTS, 6)
checksum_each = bind(_jpeg.CHECKSUM, 4)


def guard(content):
    array = allocate(len(content))
    array[:] = np.frombuffer(content, np.uint8)
    return array


def span(array):
    return array.ctypes.data, len(array)


def draw_pixels(height, width, noise=20, seed=0):
    """Return smooth colours with noise on top. Noise of 1000 leaves only extreme values."""
    rng = np.random.default_rng(seed)
    coarse = rng.uniform(0, 255, (height // 9 + 2, width // 9 + 2, 3))
    pixels = cv2.resize(coarse, (width, height)) + rng.normal(0, noise, (height, width, 3))
    return pixels.clip(0, 255).astype(np.uint8)


def compress(pixels, sampling="4:2:0", mode="RGB", **options):
    if sampling == "grey":
        mode, sampling = "L", "4:4:4"
    image = Image.fromarray(pixels).convert(mode)
    # Pillow sizes its buffer for optimized tables by a guess, which noise exceeds without this.
    options.setdefault("extra", b"\xff\xfe\x00\x02" * (pixels.size // 4) * ("optimize" in options))
    image.save(file := io.BytesIO(), "JPEG", subsampling=sampling, **options)
    return file.getvalue()


def replace(content, marker, offset, new):
    at = content.index(marker) + offset
    return content[:at] + bytes(new) + content[at + len(new) :]


class Jpeg:
    def __init__(self, content, shape=None, capacity=1 << 16):
        self.content = content
        self.data = guard(content)
        self.height, self.width = shape or Image.open(io.BytesIO(content)).size[::-1]
        self.whole = 0, self.height, 0, self.width
        self.out = allocate(3 * self.height * self.width)
        room = allocate(capacity)
        self.table = guard(room[: find_seek_points(*self.arguments, *span(room))])

    @property
    def arguments(self):
        return *span(self.data), self.height, self.width

    def decode(self, box, bits=None, flags=0, scans=False):
        """Return the box's pixels, or on failure the message. Without `bits`, use DECODE."""
        top, bottom, left, right = box
        out = self.out[3 * self.width * (self.height - bottom + top) :]
        out[:] = 77
        message = ctypes.create_string_buffer(_jpeg.MESSAGE_SIZE)
        if bits:
            table = (0, 0) if scans else span(self.table)
            first = decode_seeking(*self.arguments, *box, bits, RGB, out.ctypes.data, *table)
        else:
            outputs = out.ctypes.data, ctypes.addressof(message)
            first = decode(*self.arguments, *box, flags, *outputs, *span(self.table))
        if first < 0:
            return message.value.decode()
        assert first <= left
        return out.reshape(-1, self.width, 3)[:, left - first : right - first].copy()

    def draw_boxes(self, count):
        rng = np.random.default_rng(len(self.content))
        for _ in range(count):
            top, bottom = sorted(rng.choice(self.height + 1, 2, replace=False).tolist())
            left, right = sorted(rng.choice(self.width + 1, 2, replace=False).tolist())
            yield top, bottom, left, right

    def assert_equals_pillow(self, boxes=None):
        assert len(self.table)
        expected = np.asarray(Image.open(io.BytesIO(self.content)).convert("RGB"))
        routes = [*((bits, False) for bits in VECTORS), (VECTORS[-1], True)]
        boxes = boxes or [self.whole, *self.draw_boxes(6)]
        for box, (bits, scans) in itertools.product(boxes, routes):
            top, bottom, left, right = box
            actual = self.decode(box, bits, scans=scans)
            assert np.array_equal(actual, expected[top:bottom, left:right]), (box, bits, scans)


def list_spans(size):
    return list(itertools.combinations(range(size + 1), 2))


@each_sampling
def test_every_crop_of_a_small_image_equals_pillow(sampling):
    jpeg = Jpeg(compress(draw_pixels(10, 18, noise=60), sampling, quality=95))

    spans = itertools.product(list_spans(10), list_spans(18))

    jpeg.assert_equals_pillow([rows + columns for rows, columns in spans])


@each_sampling
@pytest.mark.parametrize("size", [48, 51])
def test_every_range_of_rows_and_of_columns_equals_pillow(sampling, size):
    jpeg = Jpeg(compress(draw_pixels(size, size, noise=60), sampling, quality=95))
    spans = list_spans(size)

    jpeg.assert_equals_pillow([(*rows, 15, 33) for rows in spans])
    jpeg.assert_equals_pillow([(15, 33, *columns) for columns in spans])


@each_sampling
def test_every_small_size_equals_pillow(sampling):
    sides = *range(1, 10), 15, 16, 17, 18, 31, 32, 33
    for height, width in itertools.product(sides, (*sides, 63, 64, 65)):
        jpeg = Jpeg(compress(draw_pixels(height, width, noise=60), sampling, quality=95))
        jpeg.assert_equals_pillow([jpeg.whole, *jpeg.draw_boxes(1)])


@each_sampling
@pytest.mark.parametrize("shape", [(333, 500), (3, 9001), (9001, 3)])
def test_large_images_equal_pillow(sampling, shape):
    Jpeg(compress(draw_pixels(*shape), sampling, quality=90)).assert_equals_pillow()


@each_sampling
@pytest.mark.parametrize("noise", [0, 30, 1000])
@pytest.mark.parametrize("options", [{}, {"optimize": True}], ids=["standard", "optimized"])
def test_qualities_equal_pillow(sampling, noise, options):
    for quality in (1, 2, 5, 10, 25, 50, 75, 90, 95, 98, 99, 100):
        pixels = draw_pixels(45, 70, noise, seed=quality)
        Jpeg(compress(pixels, sampling, quality=quality, **options)).assert_equals_pillow()


def test_all_pairs_of_chroma_values_are_converted_as_pillow_does():
    cb, cr = np.indices((256, 256), np.uint8).repeat(8, 1).repeat(8, 2)
    image = Image.merge("YCbCr", [Image.fromarray(plane) for plane in (cb * 0 + 128, cb, cr)])
    image.save(file := io.BytesIO(), "JPEG", quality=100, subsampling="4:4:4")
    jpeg = Jpeg(file.getvalue())

    jpeg.assert_equals_pillow([jpeg.whole])


@each_sampling
@pytest.mark.parametrize("interval", [1, 2, 3, 7, 13, 25, 26, 100, 5000])
@pytest.mark.parametrize("capacity", [150, 400, 9000])
def test_restart_intervals_equal_pillow(sampling, interval, capacity):
    content = compress(draw_pixels(90, 200), sampling, restart_marker_blocks=interval)

    assert b"\xff\xdd" in content
    Jpeg(content, capacity=capacity).assert_equals_pillow()


@each_sampling
def test_16_bit_quantization_tables_equal_pillow(sampling):
    content = compress(draw_pixels(40, 50, noise=200), sampling, qtables=[range(200, 328, 2)])

    assert content[content.index(DQT) + 4] >> 4 == 1
    Jpeg(content).assert_equals_pillow()


@each_sampling
def test_a_table_grows_with_its_capacity_and_never_changes_pixels(sampling):
    content = compress(draw_pixels(64, 300), sampling)
    sizes = []
    for capacity in [*range(0, 80, 4), *range(80, 1100, 60)]:
        jpeg = Jpeg(content, capacity=capacity)
        sizes.append(len(jpeg.table))
        assert sizes[-1] <= capacity
        if sizes[-1]:
            jpeg.assert_equals_pillow()

    assert sizes == sorted(sizes)
    assert sizes[0] == 0
    assert len(set(sizes)) > 5


PIXELS = draw_pixels(40, 56)
PLAIN = compress(PIXELS, quality=90)
FULL = compress(PIXELS, "4:4:4")
RESTARTING = compress(PIXELS, restart_marker_blocks=2)
NO_JFIF = FULL.replace(b"JFIF", b"none")


def add_adobe_marker(content, transform):
    segment = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00" + bytes([transform])
    return content[:2] + segment + content[2:]


def name_components(content, names):
    for index, name in enumerate(names):
        content = replace(content, SOF, 10 + 3 * index, [name])
        content = replace(content, SOS, 5 + 2 * index, [name])
    return content


def compress_with_opencv(factor):
    return cv2.imencode(".jpg", PIXELS, [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor])[1].tobytes()


ACCEPTED = {
    "from OpenCV": compress_with_opencv(0x221111),
    "bytes after the end": PLAIN + b"\xff\xd8 more",
    "no JFIF marker": NO_JFIF,
    "Adobe's YCbCr": add_adobe_marker(name_components(NO_JFIF, b"RGB"), 1),
    "JFIF overrules Adobe": add_adobe_marker(name_components(FULL, b"RGB"), 0),
    "grey with sampling factors": replace(compress(PIXELS, "grey"), SOF, 11, [0x22]),
    "extended sequential": replace(PLAIN, SOF, 1, [0xC1]),
}
DECLINED = {
    "empty": b"",
    "progressive": compress(PIXELS, progressive=True),
    "arithmetic": replace(PLAIN, SOF, 1, [0xC9]),
    "an unknown JFIF version": replace(PLAIN, b"JFIF", 5, [2]),
    "12 bits": replace(PLAIN, SOF, 4, [12]),
    "CMYK": compress(PIXELS, "4:4:4", "CMYK"),
    "RGB by Adobe's marker": add_adobe_marker(NO_JFIF, 0),
    "RGB by the components' names": name_components(NO_JFIF, b"RGB"),
    "repeated component names": name_components(FULL, [1, 1, 1]),
    "4:1:1": compress_with_opencv(0x411111),
    "4:4:0": compress_with_opencv(0x121111),
    "another height": replace(PLAIN, SOF, 6, [39]),
    "another width": replace(PLAIN, SOF, 8, [55]),
    "part of the coefficients": replace(PLAIN, SOS, 12, [9]),
    "a second scan": PLAIN[:-2] + PLAIN[PLAIN.index(SOS) :],
    "no Huffman tables": PLAIN.replace(DHT, b"\xff\xfe"),
    "too many codes": replace(PLAIN, DHT, 5, [1, 0]),
    "an invalid code": replace(PLAIN, SOS, 14, b"\xff\x00\xff\x00"),
    "a stray byte in the header": PLAIN.replace(DQT, b"\x00" + DQT, 1),
    "a stray byte at the end": PLAIN[:-2] + b"\x00" + EOI,
    "a stray byte before a restart": RESTARTING.replace(b"\xff\xd1", b"\x00\xff\xd1"),
    "restarts out of order": RESTARTING.replace(b"\xff\xd1", b"\xff\xd2"),
    "a short scan": PLAIN[:-3] + EOI,
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_harmless_variants_equal_pillow(name):
    Jpeg(ACCEPTED[name]).assert_equals_pillow()


@pytest.mark.parametrize("name", DECLINED)
def test_other_kinds_and_irregular_files_get_no_table(name):
    assert len(Jpeg(DECLINED[name], PIXELS.shape[:2]).table) == 0


@each_sampling
@pytest.mark.parametrize("scans", [1, 3, 5, 99])
def test_crops_of_a_progressive_jpeg_equal_the_whole_image_however_many_scans(sampling, scans):
    content = compress(draw_pixels(70, 90, noise=60), sampling, progressive=True)
    jpeg = Jpeg(SOS.join(content.removesuffix(EOI).split(SOS)[: 1 + scans]) + EOI)
    whole = jpeg.decode(jpeg.whole, flags=_jpeg.VERIFY)

    for box in jpeg.draw_boxes(40):
        top, bottom, left, right = box
        assert np.array_equal(jpeg.decode(box), whole[top:bottom, left:right]), box


def test_blocks_that_overflow_the_inverse_dct_are_left_to_libjpeg():
    jpeg = Jpeg(replace(PLAIN, DQT, 5, [255] * 64))

    for bits in VECTORS:
        assert jpeg.decode(jpeg.whole, bits) == ""
    assert np.array_equal(jpeg.decode(jpeg.whole), Image.open(io.BytesIO(jpeg.content)))


def test_samples_far_out_of_range_saturate_as_in_pillow():
    Jpeg(replace(PLAIN, DQT, 5, [12])).assert_equals_pillow()


@each_sampling
@pytest.mark.parametrize("width", [1, 17, 63, 64, 65, 200])
def test_other_orders_have_the_same_pixels(sampling, width):
    jpeg = Jpeg(compress(draw_pixels(19, width), sampling))
    image = Image.open(io.BytesIO(jpeg.content)).convert("RGB")

    for (order, name), bits in itertools.product([(BGR, "BGR"), (RGBX, "RGBX")], VECTORS):
        out = allocate(19 * width * len(name))
        assert decode_seeking(*jpeg.arguments, *jpeg.whole, bits, order, out.ctypes.data, 0, 0) == 0
        assert out.tobytes() == image.tobytes("raw", name)


def test_a_file_that_is_cut_anywhere_gets_no_table_and_is_not_overrun():
    table = Jpeg(RESTARTING).table
    for size in range(len(RESTARTING)):
        jpeg = Jpeg(RESTARTING[:size], PIXELS.shape[:2], capacity=200)
        assert len(jpeg.table) == 0

        jpeg.table = guard(size.to_bytes(2, "little") + table[2:].tobytes())
        jpeg.decode(jpeg.whole)


def test_decode_uses_the_table_and_then_ignores_verify():
    jpeg = Jpeg(PLAIN)
    expected = jpeg.decode((0, 8, 0, 56), VECTORS[0])
    jpeg.data[-40:] = 0xFF

    assert np.array_equal(jpeg.decode((0, 8, 0, 56), flags=_jpeg.VERIFY), expected)


def test_with_no_table_damage_beyond_the_crop_shows_only_if_verified():
    content = compress(draw_pixels(200, 200))
    expected = np.asarray(Image.open(io.BytesIO(content)))[:8]
    jpeg = Jpeg(content[:-40] + EOI)

    assert np.array_equal(jpeg.decode((0, 8, 0, 200)), expected)
    assert "premature end" in jpeg.decode((0, 8, 0, 200), flags=_jpeg.VERIFY)


def test_the_fast_dct_does_not_use_the_table():
    jpeg = Jpeg(PLAIN)
    plain = Jpeg(PLAIN, capacity=0)

    fast = jpeg.decode(jpeg.whole, flags=_jpeg.FAST_DCT)

    assert np.array_equal(fast, plain.decode(plain.whole, flags=_jpeg.FAST_DCT))
    assert not np.array_equal(fast, jpeg.decode(jpeg.whole))


@pytest.mark.parametrize("change", ["foreign", "short", "long", "predictor"])
def test_a_table_that_does_not_fit_falls_back_to_libjpeg(change):
    jpeg = Jpeg(PLAIN)
    expected = jpeg.decode(jpeg.whole)
    table = jpeg.table.tobytes()
    tables = {
        "foreign": Jpeg(compress(PIXELS, quality=80)).table,
        "short": table[:-1],
        "long": table + b"\x00",
        "predictor": table[:10] + bytes([table[10] ^ 1]) + table[11:],
    }
    jpeg.table = guard(tables[change])

    assert isinstance(jpeg.decode(jpeg.whole, VECTORS[0]), str)
    assert np.array_equal(jpeg.decode(jpeg.whole), expected)


def test_the_fallback_verifies_the_whole_file():
    jpeg = Jpeg(PLAIN[:-40], PIXELS.shape[:2])
    jpeg.table = Jpeg(PLAIN).table

    assert "Premature end" in jpeg.decode((0, 8, 0, 8))


def test_threads_with_small_stacks_decode_at_once():
    contents = [compress(draw_pixels(200, 300), sampling) for sampling in SAMPLINGS * 2]
    previous = threading.stack_size(128 * 1024)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda content: Jpeg(content).assert_equals_pillow(), contents))
    finally:
        threading.stack_size(previous)


def test_checksums_equal_those_of_the_reference_xxh64():
    known = {  # From libxxhash 0.8.1, for the bytes 0, 1, 2 and so on.
        0: 0xEF46DB3751D8E999,
        1: 0xE934A84ADB052768,
        4: 0xFFCED8604453CC1E,
        8: 0x884A173614B81B8D,
        31: 0xC346D2B59B4D8EE1,
        32: 0xCBF59C5116FF32B4,
        63: 0xE26AA9E2A95F8E4F,
        256: 0x1FACBE8406CD904B,
    }
    arrays = [guard(bytes(range(size))) for size in known]
    addresses, sizes = np.array([span(array) for array in arrays]).T.copy()
    out = np.zeros(len(known), np.uint64)

    checksum_each(addresses.ctypes.data, sizes.ctypes.data, len(known), out.ctypes.data)

    assert out.tolist() == list(known.values())
