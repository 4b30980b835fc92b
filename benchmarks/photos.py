"""A dataset of photos, and a DataLoader over the same bytes."""

import io
import os
import sys
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

LONGEST_SIDE, QUALITY = 500, 90
LABELS = range(1000)  # As in ImageNet.


def read_photos(folder):
    from ffcv_bridge.cli.demo import list_photos  # Imports FFCV, so not for the DataLoader.

    photos = []
    for path in list_photos(folder):
        with Image.open(path) as image:
            image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
            photos.append(np.array(ImageOps.exif_transpose(image).convert("RGB")))
    return photos


def write_dataset(path, images, count, mode="jpg", labels=LABELS):
    """Store `count` samples, cycling through `images` and `labels`, with FFCV's writer."""
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter

    from ffcv_bridge.beton.writing.indexing import write_index
    from ffcv_bridge.utils.cores import count_cores

    fields = {"image": RGBImageField(mode, jpeg_quality=QUALITY), "label": IntField()}
    samples = list(islice(zip(cycle(images), cycle(labels)), count))
    DatasetWriter(str(path), fields, num_workers=count_cores()).from_indexed_dataset(samples)
    write_index(path)
    _save_extents(path)


def write_as_published(path, folder, count):
    """Store `count` samples, cycling through the folder's photos. JPEGs keep their bytes."""
    from ffcv_bridge import write
    from ffcv_bridge.cli.demo import list_photos

    photos, links = list_photos(folder), path.with_suffix(".links") / "photos"
    links.mkdir(parents=True)
    for number, photo in enumerate(photos):
        with Image.open(photo) as image:
            if image.format not in ("JPEG", "MPO"):  # `write` would store its pixels.
                photos[number] = path.with_suffix(f".{number}.jpg")
                image.convert("RGB").save(photos[number], quality=QUALITY)
    for index in range(count):
        photo = Path(photos[index % len(photos)]).resolve()
        (links / f"{index:08}{photo.suffix}").symlink_to(photo)
    write(links.parent, path, apply_exif=False)
    _save_extents(path)


def hide_index(path):
    """Return another name for a dataset, beside which there is no index."""
    other = path.with_name(f"unindexed-{os.getpid()}.beton")
    other.hardlink_to(path)
    return other


def list_contents(path):
    """Return each sample's stored bytes, as views of the mapped file."""
    file, extents = memoryview(np.memmap(path, mode="r")), np.load(path.with_suffix(".npy"))
    return [file[pointer : pointer + size] for pointer, size, *_ in extents.tolist()]


def _save_extents(path):
    """Save a .npy with which other loaders can find the samples."""
    from ffcv_bridge.beton.reading.storage import Storage

    stored = Storage(str(path), {}, os_cache=True).fields["image"]
    columns = stored.extents.pointers, stored.extents.sizes, stored.metadata["height"]
    np.save(path.with_suffix(".npy"), np.stack([*columns, stored.metadata["mode"]], axis=1))


class StoredPhotos(torch.utils.data.Dataset):
    """A torch Dataset over the bytes that `write_dataset` stored."""

    def __init__(self, path, transform, labels=LABELS):
        self._file = memoryview(np.memmap(path, mode="r"))
        self._extents = np.load(path.with_suffix(".npy"))
        self._transform, self._labels = transform, labels

    def __len__(self):
        return len(self._extents)

    def __getitem__(self, index):
        pointer, size, height, is_raw = self._extents[index].tolist()
        content = self._file[pointer : pointer + size]
        if is_raw:
            image = Image.frombytes("RGB", (size // height // 3, height), content)
        else:
            image = Image.open(io.BytesIO(content)).convert("RGB")
        return self._transform(image), self._labels[index % len(self._labels)]


def make_data_loader(dataset, batch_size, workers, pins=False, collate=None):
    return torch.utils.data.DataLoader(
        dataset,
        batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        persistent_workers=True,
        pin_memory=pins,
        collate_fn=collate,
        worker_init_fn=limit_opencv,
    )


def limit_opencv(_):
    """Disable OpenCV's threads, which would compete with other workers and slow the DataLoader."""
    if opencv := sys.modules.get("cv2"):
        opencv.setNumThreads(0)
