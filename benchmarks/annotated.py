"""A dataset of photos with synthetic masks and boxes, and a DataLoader over the same bytes."""

import io
import json
from functools import partial

import numpy as np
import torch
from PIL import Image, ImageFilter
from torchvision import tv_tensors

from benchmarks.photos import QUALITY, limit_opencv

FIELDS = ("image", "mask", "boxes", "labels")


def annotate(random, image):
    """Add a mask (a palette PNG of a few smooth regions) and, on average, seven labelled boxes."""
    mask = Image.fromarray(image).convert("L").filter(ImageFilter.GaussianBlur(12)).quantize(4)
    mask.save(file := io.BytesIO(), "PNG")
    count, size = random.integers(0, 15), np.array(image.shape[1::-1])
    starts = random.uniform(0, 0.6, (count, 2))
    boxes = np.hstack([starts * size, (starts + random.uniform(0.1, 0.39, (count, 2))) * size])
    labels = random.integers(0, 80, count)
    return image, np.frombuffer(file.getvalue(), np.uint8), boxes.round(1).tolist(), labels.tolist()


def write_annotated(path, images, count):
    from ffcv import DatasetWriter, fields

    from ffcv_bridge.beton.reading.storage import Storage
    from ffcv_bridge.beton.writing.indexing import write_index

    samples = list(map(partial(annotate, np.random.default_rng(0)), images))
    image = fields.RGBImageField("jpg", jpeg_quality=QUALITY)
    types = image, fields.BytesField(), fields.JSONField(), fields.JSONField()
    writer = DatasetWriter(str(path), dict(zip(FIELDS, types, strict=True)), num_workers=1)
    writer.from_indexed_dataset([samples[index % len(samples)] for index in range(count)])
    write_index(path)
    extents = [each.extents for each in Storage(str(path), {}, os_cache=True).fields.values()]
    np.save(
        path.with_suffix(".npy"),
        np.transpose([(it.pointers, it.sizes) for it in extents], (2, 0, 1)),
    )


class Annotated(torch.utils.data.Dataset):
    def __init__(self, path, transform, recipe):
        self._file, self._extents = (
            memoryview(np.memmap(path, mode="r")),
            np.load(path.with_suffix(".npy")),
        )
        self._transform, self._recipe = transform, recipe
        self._takes_arrays = type(transform).__module__.startswith("albumentations")

    def __len__(self):
        return len(self._extents)

    def __getitem__(self, index):
        image, mask, *lists = (
            self._file[at : at + size] for at, size in self._extents[index].tolist()
        )
        image = Image.open(io.BytesIO(image)).convert("RGB")
        is_whole = self._recipe.is_whole
        if "mask" in self._recipe.targets:
            mask = Image.open(io.BytesIO(mask))
            return self._transform(image, mask) if is_whole else self._segment(image, mask)
        boxes, labels = (json.loads(bytes(each[:-1])) for each in lists)
        return self._transform(image, boxes) if is_whole else self._detect(image, boxes, labels)

    def _segment(self, image, mask):
        mask = np.array(mask)
        if not self._takes_arrays:
            return self._transform(image, tv_tensors.Mask(mask))
        result = self._transform(image=np.asarray(image), mask=mask)
        return result["image"], result["mask"]

    def _detect(self, image, boxes, labels):
        if self._takes_arrays:
            target = self._transform(image=np.asarray(image), bboxes=boxes, labels=labels)
            return target["image"], target["bboxes"], target["labels"]
        boxes = tv_tensors.BoundingBoxes(
            torch.tensor(boxes).view(-1, 4), format="XYXY", canvas_size=image.size[::-1]
        )
        image, target = self._transform(image, {"boxes": boxes, "labels": torch.tensor(labels)})
        if self._recipe.is_ragged:
            return image, target
        return image, target["boxes"].tolist(), target["labels"].tolist()


def _collate_boxes(samples):
    """Collate boxes as Python lists, which is far faster than a shared tensor for each sample."""
    images, boxes, labels = zip(*samples, strict=True)
    return torch.utils.data.default_collate(images), boxes, labels


def _collate_lists(samples):
    """The usual `collate_fn` for detectors."""
    return tuple(zip(*samples, strict=True))


def make_annotated_loader(path, transform, recipe, batch_size, workers):
    has_masks = "mask" in recipe.targets
    collate = _collate_lists if recipe.is_ragged or recipe.is_whole else _collate_boxes
    return torch.utils.data.DataLoader(
        Annotated(path, transform, recipe),
        batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        persistent_workers=True,
        collate_fn=None if has_masks else collate,
        worker_init_fn=limit_opencv,
    )
