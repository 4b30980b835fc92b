"""Writes the PNG target's first inputs to a folder: zlib streams and PNG files.

python fuzz/png/seeds.py FOLDER
"""

import io
import sys
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

STRATEGIES = zlib.Z_DEFAULT_STRATEGY, zlib.Z_HUFFMAN_ONLY, zlib.Z_RLE, zlib.Z_FIXED


def list_contents(random):
    """Each is a hard case for streams that start on a guess, or for the buffers."""
    noise = random.laplace(0, 4, 9000).astype(np.int8).tobytes()
    return [
        b"",
        noise[:300],
        noise,
        random.laplace(0, 1, 9000).astype(np.int8).tobytes() + bytes(range(256)),  # Long words.
        random.integers(0, 8, 9000, np.uint8).tobytes(),  # Words of one length never resynchronise.
        (random.random(60_000) < 0.01).tobytes(),  # A word of one bit fills a stream's buffer.
        bytes(700_000),
        noise[:5000] * 60,
        b"".join(noise[:period] * 90 for period in range(1, 40)),
    ]


def list_streams(random):
    for content in list_contents(random):
        for strategy in STRATEGIES:
            for memory_level in (1, 9):  # It sets the size of blocks.
                compressor = zlib.compressobj(6, memLevel=memory_level, strategy=strategy)
                yield compressor.compress(content) + compressor.flush()
    yield zlib.compress(random.bytes(3000), 0)
    yield zlib.compress(random.bytes(70_000), 0)
    yield zlib.compress(random.laplace(0, 9, 200_000).astype(np.int8).tobytes())


def list_files(random):
    text = PngImagePlugin.PngInfo()
    text.add_text("Title", "noise")
    text.add(b"gAMA", (45455).to_bytes(4))
    for height, width in (1, 1), (19, 37):
        image = Image.fromarray(random.integers(0, 9, (height, width, 3), np.uint8) * 31)
        images = [image.convert(mode) for mode in ("1", "L", "LA", "RGB", "RGBA")]
        images += [image.quantize(colours) for colours in (2, 4, 16, 256)]
        images += [Image.fromarray(random.integers(0, 999, (height, width), np.uint16))]
        for number, variant in enumerate(images):
            options = {"pnginfo": text, "dpi": (72, 72)} if number % 2 else {}
            variant.save(file := io.BytesIO(), "PNG", **options)
            yield file.getvalue()


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    for number, seed in enumerate([*list_streams(random), *list_files(random)]):
        (folder / f"seed-{number:03}").write_bytes(seed)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
