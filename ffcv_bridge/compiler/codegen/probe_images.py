"""The synthetic images that the parity check runs on."""

import math
from functools import lru_cache

import numpy as np

SMALL, LARGE = (61, 82), (293, 370)  # Probe sizes. A resize starts with the large one.


@lru_cache(maxsize=4)
def make_smooth_probe(height: int, width: int, channels: int) -> np.ndarray:
    """A uint8 image of gradients and noise, different in each channel, with no black or white."""
    y, x, channel = np.ogrid[:height, :width, :channels]
    slopes = np.sin(
        (x / width * (3 + channel) + y / height * (5 - 2 * channel) + channel), dtype="f"
    )
    noise = np.random.default_rng(0).integers(0, 60, (height, width, channels), np.uint8)
    return (100 + 80 * slopes).astype(np.uint8) + noise


def make_varied_probe(height: int, width: int, channels: int) -> np.ndarray:
    """A uint8 image of small patches that reach the special cases of colour and resampling code."""
    tile = _make_patches(channels)
    repeats = math.ceil(height / tile.shape[0]), math.ceil(width / tile.shape[1]), 1
    return np.ascontiguousarray(np.tile(tile, repeats)[:height, :width])


@lru_cache(maxsize=4)
def _make_patches(channels: int) -> np.ndarray:
    """Patches of 5 x 7 pixels. Every row and every column of patches has each kind of content."""
    random = np.random.default_rng(0)
    noise = random.integers(0, 256, (*SMALL, channels), np.uint8)
    rows, columns = np.arange(SMALL[0])[:, None] // 5, np.arange(SMALL[1]) // 7
    colours = noise[rows, columns]  # One for each patch.
    white = np.uint8(255)
    smooth = make_smooth_probe(*SMALL, channels)
    kinds = [
        noise,
        noise[..., :1],  # Greys.
        (noise[..., :1] > 127) * white,  # Black and white pixels, with hard edges between them.
        smooth,
        (colours > 127) * white,  # Flat primary colours, black and white.
        np.where(noise == noise.min(axis=2, keepdims=True), 0, noise),  # Saturated colours.
        colours,  # Flat regions, as in a mask.
        smooth,
        noise // 32 + (colours[..., :1] > 127) * np.uint8(248),  # Nearly black, and nearly white.
        colours[..., :1],  # Flat greys.
        smooth,
    ]
    return np.choose(((3 * rows + columns) % len(kinds))[..., None], kinds).astype(np.uint8)
