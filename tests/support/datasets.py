"""Small real datasets, written by FFCV's own writer."""

import io
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import skimage.data
import torch
from ffcv import fields
from ffcv.writer import DatasetWriter
from PIL import Image

from support.operations import PairField

PAGE_SIZE = 1 << 21  # The minimum that FFCV allows.
RANDOM = np.random.default_rng(0)
ARRAYS = {
    "points": RANDOM.random((8, 12, 3), np.float32),
    "chw": RANDOM.random((8, 3, 8, 10), np.float32),
    "bands": RANDOM.random((8, 6, 8, 10), np.float32),
    "hwc": RANDOM.integers(0, 256, (8, 8, 10, 3), np.uint8),
    "mask": RANDOM.integers(0, 4, (8, 8, 10), np.uint8),
    "spectra": np.arange(8 * 5 * 12 * 10, dtype=np.float32).reshape(8, 5, 12, 10),
}


@dataclass
class Dataset:
    path: str
    images: list  # As Pillow decodes them.


def write(path, samples, **field_types):
    writer = DatasetWriter(str(path), field_types, page_size=PAGE_SIZE, num_workers=1)
    writer.from_indexed_dataset(samples)
    return str(path)


def write_images(path, images):
    """Store arrays raw and bytes as JPEGs, unchanged. Each sample's label is its index."""

    def encode(metadata, image, malloc):
        is_jpeg = isinstance(image, bytes)
        metadata["mode"] = 0 if is_jpeg else 1
        metadata["height"], metadata["width"] = decode(image).shape[:2]
        content = np.frombuffer(image, np.uint8) if is_jpeg else image.reshape(-1)
        metadata["data_ptr"], memory = malloc(content.size)
        memory[:] = content

    field = fields.RGBImageField()
    field.encode = encode
    samples = list(zip(images, range(len(images)), strict=True))
    path = write(path, samples, image=field, label=fields.IntField())
    return Dataset(path, [decode(image) for image in images])


def decode(image):
    if isinstance(image, bytes):
        return np.array(Image.open(io.BytesIO(image)).convert("RGB"))
    return image


def encode(array, mode="RGB", **options):
    file = io.BytesIO()
    Image.fromarray(array).convert(mode).save(file, "JPEG", **{"quality": 90, **options})
    return file.getvalue()


def make_noise(height, width):
    return RANDOM.integers(0, 256, (height, width, 3), np.uint8)


def make_coordinates(height, width):
    """Each pixel holds its own row and column, and blue is 255, unlike any padding."""
    rows, columns = np.mgrid[:height, :width]
    return np.stack([rows, columns, np.full_like(rows, 255)], axis=2).astype(np.uint8)


def write_all(folder):
    photos = [skimage.data.astronaut(), skimage.data.chelsea(), skimage.data.coffee()]
    # Test modules draw from RANDOM as they are collected, so its state depends on the selection.
    patches, corners = [], np.random.default_rng(0)
    for number in range(100):
        top, left = corners.integers(0, 200, 2)
        patches.append(np.ascontiguousarray(photos[number % 3][top::3, left::3][:32, :32]))
    cat = photos[1]
    jpegs = [
        encode(photos[0][:255, :241]),
        encode(cat[:199, :251], subsampling="4:4:4"),
        encode(photos[2][:131, :250], subsampling="4:2:2"),
        encode(cat[:250, :97], progressive=True),
        encode(cat[:100, :120], mode="L"),
        encode(cat[:160, :160], restart_marker_blocks=3, optimize=True),
        encode(make_noise(75, 93)),
        encode(make_noise(9, 5)),
        encode(make_noise(1, 1)),
    ]
    raw = [make_noise(*size) for size in [(64, 64), (17, 200), (211, 30), (3, 2), (1, 1), (33, 47)]]
    mixed = [*jpegs, *raw, np.ascontiguousarray(cat[:240, :255])]
    everything = [
        (
            patches[i],
            i,
            i / 4,
            RANDOM.random((6, 5, 2), np.float32),
            torch.arange(4) * i,
            np.full(i % 5 + 1, i, np.uint8),
            {"index": i, "text": "é" * i},
            (i, -i),
        )
        for i in range(24)
    ]
    return SimpleNamespace(
        folder=folder,
        small=write_images(folder / "small.beton", patches),
        small_jpeg=write_images(folder / "small_jpeg.beton", [encode(each) for each in patches]),
        copies=write_images(folder / "copies.beton", [patches[1]] * 64),
        photos=write_images(
            folder / "photos.beton",
            [encode(photos[i % 3][i * 3 : 280, i * 5 : 440]) for i in range(24)],
        ),
        mixed=write_images(folder / "mixed.beton", mixed),
        mixed_coordinates=write_images(
            folder / "mixed_coordinates.beton",
            [make_coordinates(*decode(each).shape[:2]) for each in mixed],
        ),
        coordinates=write_images(folder / "coordinates.beton", [make_coordinates(60, 90)]),
        paged=write_images(folder / "paged.beton", [make_noise(400, 400) for _ in range(48)]),
        arrays=write(
            folder / "arrays.beton",
            list(zip(*ARRAYS.values(), strict=True)),
            **{name: fields.NDArrayField(it.dtype, it.shape[1:]) for name, it in ARRAYS.items()},
        ),
        everything=write(
            folder / "everything.beton",
            everything,
            image=fields.RGBImageField(),
            label=fields.IntField(),
            weight=fields.FloatField(),
            array=fields.NDArrayField(np.dtype("float32"), (6, 5, 2)),
            tensor=fields.TorchTensorField(torch.int64, (4,)),
            blob=fields.BytesField(),
            json=fields.JSONField(),
            pair=PairField(),
        ),
    )
