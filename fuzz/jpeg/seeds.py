"""Writes the JPEG target's first inputs to a folder, in the form that target.c reads.

python fuzz/jpeg/seeds.py FOLDER
"""

import io
import itertools
import struct
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from ffcv_bridge.compiler.kernels.jpeg.native import make_seek_table

SIZES = (1, 1), (9, 4), (17, 35), (150, 20), (20, 150)
SAMPLINGS = "4:2:0", "4:2:2", "4:4:4", "grey"
OPTIONS = (
    {"quality": 90},
    {"quality": 100, "optimize": True},
    {"quality": 3, "optimize": True},
    {"quality": 60, "restart_marker_blocks": 3},
    {"qtables": [[300] * 64], "restart_marker_rows": 1},
)


def draw_ramps(height, width, rng):
    ramps = np.indices((height, width, 3)).T @ rng.uniform(-9, 9, 3)
    return ramps.T + rng.normal(128, rng.choice([0, 5, 90]), (height, width, 3))


def draw_flat(height, width, rng):
    return np.full((height, width, 3), rng.uniform(0, 255, 3))


def draw_periodic(height, width, rng):
    """Every MCU has the same bits, so a scan from a wrong start may never resynchronise."""
    rows, columns = np.indices((height, width)) % 8
    return rng.normal(128, 12, (8, 8, 3))[rows, columns]


def draw_noise(height, width, rng):
    """Its scan is long enough to be read in groups of symbols."""
    return rng.normal(128, 40, (height, width, 3))


def make_seed(draw, height, width, sampling, options, rng):
    image = Image.fromarray(draw(height, width, rng).clip(0, 255).astype(np.uint8))
    if sampling == "grey":
        image = image.convert("L")
        sampling = "4:4:4"
    image.save(file := io.BytesIO(), "JPEG", subsampling=sampling, **options)
    capacity = rng.choice([16 + height, 1000])
    table = make_seek_table(file.getvalue(), height, width, capacity)
    crop = rng.integers(0, 20, 4) * rng.integers(2)
    damage = rng.integers(1, 256, 2)
    request = struct.pack("<10H", height, width, *crop, capacity, len(table), *damage)
    return request + table + file.getvalue()


def write_seeds(folder):
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    images = [(draw_ramps, *size) for size in SIZES]
    images += [(draw_flat, 160, 200), (draw_periodic, 64, 80), (draw_noise, 64, 96)]
    cases = itertools.product(images, SAMPLINGS, OPTIONS)
    for index, (image, sampling, options) in enumerate(cases):
        (folder / f"seed-{index:03}").write_bytes(make_seed(*image, sampling, options, rng))


if __name__ == "__main__":
    write_seeds(Path(sys.argv[1]))
