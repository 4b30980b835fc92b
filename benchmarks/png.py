"""Times PNG decoding alone, on one core: ours against OpenCV and Pillow.

    python -m benchmarks.png FOLDER

The folder's photos are saved as several kinds of PNG file. Contenders take turns over all the
files, and each file's fastest round counts, in CPU time.
"""

import argparse
import io
import math
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from benchmarks.photos import read_photos
from ffcv_bridge.compiler.kernels.png.files import decode

TILE_SIZE = 500, 375
TILES_ACROSS = 8  # For 12 megapixels.

CONTENDERS: dict[str, Callable[[bytes], object]] = {
    "ours": decode,
    "ours, BGR": lambda content: decode(content, "BGR"),
    "OpenCV": lambda content: cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED),
    "Pillow": lambda content: Image.open(io.BytesIO(content)).load(),
}


def save(image: Image.Image, **options: int) -> bytes:
    image.save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


def save_with_opencv(image: Image.Image) -> bytes:
    return cv2.imencode(".png", np.asarray(image)[..., ::-1])[1].tobytes()


def make_mask(photo: Image.Image) -> Image.Image:
    return photo.resize((12, 12)).resize(photo.size).quantize(6, dither=Image.Dither.NONE)


def make_mosaic(photos: list[Image.Image]) -> Image.Image:
    width, height = TILE_SIZE
    mosaic = Image.new("RGB", (TILES_ACROSS * width, TILES_ACROSS * height))
    for number in range(TILES_ACROSS**2):
        row, column = divmod(number, TILES_ACROSS)
        mosaic.paste(photos[number % len(photos)].resize(TILE_SIZE), (column * width, row * height))
    return mosaic


def make_files(photos: list[Image.Image]) -> dict[str, list[bytes]]:
    mosaic = make_mosaic(photos)
    return {
        "Photos saved by Pillow": [save(photo) for photo in photos],
        "The same, at level 1": [save(photo, compress_level=1) for photo in photos],
        "Photos saved by OpenCV": [save_with_opencv(photo) for photo in photos],
        "Palette masks": [save(make_mask(photo)) for photo in photos],
        "32 x 32 pixels": [save(photo.resize((32, 32))) for photo in photos],
        "12 megapixels, by Pillow": [save(mosaic)],
        "12 megapixels, by OpenCV": [save_with_opencv(mosaic)],
    }


def measure(files: list[bytes], rounds: int) -> dict[str, float]:
    """Return each contender's mean time for a file, in microseconds."""
    fastest = {name: [math.inf] * len(files) for name in CONTENDERS}
    for _ in range(rounds):
        for name, function in CONTENDERS.items():
            for number, content in enumerate(files):
                start = time.thread_time()
                result = function(content)
                fastest[name][number] = min(fastest[name][number], time.thread_time() - start)
                assert result is not None
    return {name: 1e6 * sum(seconds) / len(files) for name, seconds in fastest.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    photos = [Image.fromarray(pixels) for pixels in read_photos(arguments.folder)]
    print(f"| Microseconds a file | KB | {' | '.join(CONTENDERS)} | x OpenCV |")
    print("|---" * (len(CONTENDERS) + 3) + "|")
    for kind, files in make_files(photos).items():
        times = measure(files, arguments.rounds)
        kilobytes = sum(map(len, files)) / len(files) / 1000
        cells = " | ".join(f"{value:,.0f}" for value in [kilobytes, *times.values()])
        print(f"| {kind} | {cells} | {times['OpenCV'] / times['ours, BGR']:.1f} |", flush=True)


if __name__ == "__main__":
    main()
