"""Times JPEG decoding on one core: libjpeg-turbo against ours, with an index and without.

    python -m benchmarks.decoding FOLDER

The folder's JPEGs are decoded as they are, and after resizing and compressing them as the other
benchmarks do. Contenders take turns over all the photos, and each photo's least CPU time counts.
"""

import argparse
import ctypes
import io
import math
import time
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from ffcv_bridge.compiler.kernels.jpeg import _jpeg, files

LONGEST_SIDE, QUALITY = 500, 90
TABLE_SHARE = 0.037
WINDOWS = "crop", "whole"
RGB = 0


def bind(address, argument_count):
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * argument_count)(address)


decode = bind(_jpeg.DECODE, 13)
decode_seeking = bind(_jpeg.DECODE_SEEKING, 13)
find_seek_points = bind(_jpeg.FIND_SEEK_POINTS, 6)


class Photo:
    """A JPEG, its seek table and one crop of it, as arguments for the C functions."""

    def __init__(self, content, rng):
        width, height = Image.open(io.BytesIO(content)).size
        self._data = np.frombuffer(content, np.uint8)
        self._table = np.empty(int(TABLE_SHARE * len(content)), np.uint8)
        self.size, self.pixels = len(content), height * width
        self.jpeg = self._data.ctypes.data, len(content), height, width
        self.room = self._table.ctypes.data, len(self._table)
        self.table = self._table.ctypes.data, find_seek_points(*self.jpeg, *self.room)
        self.windows = {"crop": draw_crop(height, width, rng), "whole": (0, height, 0, width)}


def draw_crop(height, width, rng):
    """Return top, bottom, left and right, distributed as RandomResizedCrop's defaults are."""
    for _ in range(10):
        area, ratio = height * width * rng.uniform(0.08, 1), (4 / 3) ** rng.uniform(-1, 1)
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = (int(rng.integers(gap + 1)) for gap in (height - rows, width - columns))
            return top, top + rows, left, left + columns
    return 0, height, 0, width


def recompress(content):
    image = Image.open(io.BytesIO(content)).convert("RGB")
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    image.save(file := io.BytesIO(), "JPEG", quality=QUALITY, subsampling="4:2:0")
    return file.getvalue()


def measure(contenders, rounds):
    """Return the mean microseconds for a call, given each contender's function and arguments."""
    times = {name: np.full(len(calls), np.inf) for name, (_, calls) in contenders.items()}
    for _ in range(rounds):
        for name, (function, calls) in contenders.items():
            for index, arguments in enumerate(calls):
                start = time.thread_time()
                result = function(*arguments)
                times[name][index] = min(times[name][index], time.thread_time() - start)
                has_failed = result < 0 if isinstance(result, int) else result is None
                assert not has_failed, f"{name} failed"
    return {name: 1e6 * seconds.mean() for name, seconds in times.items()}


def report(title, contents, rounds):
    rng = np.random.default_rng(0)
    photos = [photo for content in contents if (photo := Photo(content, rng)).table[1]]
    buffers = np.empty(3 * max(photo.pixels for photo in photos), np.uint8), np.empty(256, np.uint8)
    out, message = (buffer.ctypes.data for buffer in buffers)
    decoders = {bits: f"ours, {bits} bits" for bits in (512, 256, 128) if bits <= _jpeg.VECTOR_BITS}
    contenders = {"indexing": (find_seek_points, [(*photo.jpeg, *photo.room) for photo in photos])}
    for window in WINDOWS:
        requests = [((*photo.jpeg, *photo.windows[window]), photo.table) for photo in photos]
        calls = [(*request, _jpeg.LIBJPEG_ONLY, out, message, 0, 0) for request, _ in requests]
        contenders["libjpeg-turbo", window] = decode, calls
        calls = [(*request, 0, out, message, 0, 0) for request, _ in requests]
        contenders["ours, no index", window] = decode, calls
        for bits, name in decoders.items():
            calls = [(*request, bits, RGB, out, *table) for request, table in requests]
            contenders[name, window] = decode_seeking, calls
    times = measure(contenders, rounds)

    size, table_size = np.mean([(photo.size, photo.table[1]) for photo in photos], axis=0)
    print(f"{title}: {len(photos)} of {len(contents)} have a table; {size / 1000:.0f} KB each")
    print(f"  {'microseconds':16}{'crop':>7}{'whole':>14}")
    for name in ("libjpeg-turbo", "ours, no index", *decoders.values()):
        pairs = ((times[name, window], times["libjpeg-turbo", window]) for window in WINDOWS)
        cells = (f"{own:7.0f} {baseline / own:5.2f}x" for own, baseline in pairs)
        print(f"  {name:16}{''.join(cells)}")
    print(f"  {'indexing':16}{times['indexing']:21.0f}")
    print(f"  table: {table_size:.0f} bytes, {table_size / size:.1%} of the JPEG")
    report_files(contents, rounds)


def open_in_pillow(content):
    image = Image.open(io.BytesIO(content))
    image.load()
    return image


def report_files(contents, rounds):
    """Time the calls that Python code makes, on the files that we vouch for."""
    functions = {
        "files.scan": files.scan,
        "files.decode, RGB": files.decode,
        "files.decode, BGR": lambda content: files.decode(content, "BGR"),
        "cv2.imdecode": lambda content: cv2.imdecode(np.frombuffer(content, np.uint8), 1),
        "files.decode_image": files.decode_image,
        "Image.open, load": open_in_pillow,
    }
    calls = [(content,) for content in contents if files.scan(content)]
    times = measure({name: (function, calls) for name, function in functions.items()}, rounds)
    print(f"  from Python, on the {len(calls)} colour files:")
    for name, microseconds in times.items():
        print(f"  {name:21}{microseconds:16.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a folder of JPEG files")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    cv2.setNumThreads(1)
    paths = sorted(options.folder.rglob("*"))
    contents = [path.read_bytes() for path in paths if path.suffix.lower() in (".jpg", ".jpeg")]
    resized = [recompress(content) for content in contents]
    report(f"At most {LONGEST_SIDE} px, quality {QUALITY}, 4:2:0", resized, options.rounds)
    report("As published", contents, options.rounds)


if __name__ == "__main__":
    main()
