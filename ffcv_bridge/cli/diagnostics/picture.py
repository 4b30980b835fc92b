"""Draws samples, with their masks, boxes and keypoints, in a grid for `preview`."""

import colorsys
import itertools
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.compiler.ir.samples import Layout, guess_layout, to_tensor

SIDE = 192
GAP = 4
HEADER = 18  # The height of a line of text.

Statistics = tuple[np.ndarray, np.ndarray]  # The mean and standard deviation of a normalisation.


@dataclass
class Tile:
    pixels: np.ndarray  # uint8 RGB, HWC.
    masks: list[np.ndarray] = field(default_factory=list)
    boxes: Sequence[Sequence[float]] = ()  # x1, y1, x2, y2 in pixels.
    labels: Sequence[object] = ()
    keypoints: Sequence[Sequence[float]] = ()


def check_picture(picture: Path) -> None:
    if not picture.parent.is_dir() or picture.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise ValueError(f"Cannot save to {picture}. Name a .png or .jpg in a folder that exists.")


def find_statistics(objects: Iterable[object]) -> Statistics | None:
    """Return those of the first normalisation among `objects`."""
    for transform in filter(callable, objects):
        if (found := find_adapter(transform).read_statistics(transform)) is not None:
            mean, deviation = (np.ravel(np.asarray(values, float)) for values in found)
            return mean, deviation
    return None


def to_hwc(sample: object) -> np.ndarray:
    """Return an image or a mask as an array of floats."""
    likely: Layout = "hwc" if isinstance(sample, np.ndarray) else "chw"
    array = to_tensor(sample).detach().cpu().double().numpy()
    if array.ndim not in (2, 3):
        raise ValueError(f"The pipeline yields shape {array.shape}, which is not an image.")
    is_chw = guess_layout(array.shape, likely) == "chw"
    return array.transpose(1, 2, 0) if is_chw else np.atleast_3d(array)


def to_uint8_rgb(sample: object, statistics: Statistics | None) -> np.ndarray:
    """Return uint8 RGB, undoing any normalisation. Unknown scales are stretched to 0..255."""
    values = np.nan_to_num(to_hwc(sample))
    tensor = to_tensor(sample)
    if statistics is not None and tensor.is_floating_point():
        mean, deviation = statistics
        values = (values * deviation + mean) * (1 if max(*mean, *deviation) > 8 else 255)
    elif values.min() < 0 or values.max() > 255:
        values = (values - values.min()) * (255 / (np.ptp(values) or 1))
    elif tensor.is_floating_point() and values.max() < 2:
        values = values * 255
    values = values[..., :3] if values.shape[2] >= 3 else values[..., :1].repeat(3, axis=2)
    return np.rint(values).clip(0, 255).astype(np.uint8)


def _find_colour(number: int) -> np.ndarray:
    return np.rint(255 * np.array(colorsys.hsv_to_rgb(number * 0.618 % 1, 0.9, 1)))


def to_ascii(text: str) -> str:
    """Drop accents, and put ? for other characters that Pillow's built-in font lacks."""
    decomposed = unicodedata.normalize("NFKD", text)
    letters = itertools.filterfalse(unicodedata.combining, decomposed)
    return "".join(letters).encode("ascii", "replace").decode()


def save_sheet(
    picture: Path, titles: Sequence[str], labels: Mapping[int, str], rows: Sequence[Sequence[Tile]]
) -> None:
    """Draw a title above each column, and below each row its sample's index and label."""
    width = SIDE + GAP
    height = SIDE + HEADER
    sheet = Image.new("RGB", (len(titles) * width + GAP, len(rows) * height + HEADER), "white")
    pen = ImageDraw.Draw(sheet)
    for column, title in enumerate(titles):
        pen.text((GAP + column * width, 3), title, "black")
    for row, ((index, label), tiles) in enumerate(zip(labels.items(), rows, strict=True)):
        top = HEADER + row * height
        pen.text((GAP, top + SIDE + 1), f"sample {index}: {label}".removesuffix(": "), "black")
        for column, tile in enumerate(tiles):
            sheet.paste(_draw_tile(tile), (GAP + column * width, top))
    sheet.save(picture)
    print(f"Saved samples {', '.join(map(str, labels))} to {picture}")


def _draw_tile(tile: Tile) -> Image.Image:
    pixels = tile.pixels.copy()
    for mask in tile.masks:
        classes = mask[..., 0] if mask.shape[2] == 1 else (mask.argmax(2) + 1) * mask.any(2)
        for value in np.unique(classes[classes != 0]):
            area = classes == value
            pixels[area] = (pixels[area] + _find_colour(value)) // 2
    scale = SIDE / max(pixels.shape[:2])
    size = max(round(pixels.shape[1] * scale), 1), max(round(pixels.shape[0] * scale), 1)
    image = Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST if scale > 1 else None)
    pen = ImageDraw.Draw(image)
    for number, box in enumerate(tile.boxes):
        left, top, right, bottom = (scale * coordinate for coordinate in box[:4])
        label = tile.labels[number] if number < len(tile.labels) else None
        corners = min(left, right), min(top, bottom), max(left, right), max(top, bottom)
        pen.rectangle(corners, outline="yellow", width=2)
        pen.text((left + 4, top + 2), "" if label is None else str(label), "yellow")
    for x, y, *_ in tile.keypoints:
        pen.ellipse((scale * x - 3, scale * y - 3, scale * x + 3, scale * y + 3), "cyan", "black")
    return image
