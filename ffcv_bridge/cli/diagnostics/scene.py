"""Works out what a pipeline's outputs show, so that a preview can draw them."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ffcv_bridge.adapters.base import copy_with
from ffcv_bridge.adapters.calling.contents import walk
from ffcv_bridge.beton.reading.format import FieldType
from ffcv_bridge.beton.reading.storage import Storage
from ffcv_bridge.beton.reading.values import holds_numbers
from ffcv_bridge.cli.diagnostics.picture import (
    Statistics,
    Tile,
    find_statistics,
    to_ascii,
    to_hwc,
    to_uint8_rgb,
)
from ffcv_bridge.compiler.ir.roles import LISTS, POINTS
from ffcv_bridge.compiler.ir.samples import find_kind, name_dtype, to_array
from ffcv_bridge.loading.plan.graph import Step
from ffcv_bridge.loading.plan.parse.pipelines import parse
from ffcv_bridge.loading.plan.parse.specs import PipelineSpec, list_specs
from ffcv_bridge.loading.steps import Decode, Joint, Member
from ffcv_bridge.utils.ffcv_classes import extends_ffcv
from ffcv_bridge.utils.trees import list_leaves

Outputs = dict[str, list[Any]]  # What the pipelines give for one sample: each field's views.

_V2_FORMATS = {"XYWH": "coco", "CXCYWH": "cxcywh"}


class Scene:
    """Classifies each output as an image, or as an annotation to draw on the images."""

    def __init__(self, path: Path, pipelines: Mapping[str, object], classes: Sequence[str]) -> None:
        storage = Storage(str(path), {}, os_cache=True)
        specs = list_specs(pipelines, storage.fields)
        self.sample_count = storage.sample_count
        self._storage = storage
        self._specs = specs
        self._classes = dict(enumerate(classes))
        outputs = map(list_leaves, parse(specs, storage.fields).outputs)
        self._ends = dict(zip(specs, outputs, strict=True))  # The last step of each view.
        self._members = {
            name: item
            for name, spec in specs.items()
            for item in reversed(spec.transforms)
            if isinstance(item, Member)
        }
        if not any(member.role in POINTS for member in self._members.values()):
            members = self._members.items()  # Labels are drawn only beside boxes or keypoints.
            self._members = {name: member for name, member in members if member.role != "labels"}
        self.images = [name for name in specs if self._find_role(name) == "image"]
        if not self.images:
            raise ValueError("The pipeline yields no image. Give it a field that holds images.")

    def name_label(self, index: int) -> str:
        """Return a sample's label or its class names, if it has any."""
        field = self._storage.fields.get("label")
        labels = []
        if field is not None and holds_numbers(field):
            labels = [field.metadata[index].item()]
        elif field is not None and field.format.shape == (len(self._classes),):
            flags = np.frombuffer(field.read_bytes(index), field.format.dtype)
            labels = np.flatnonzero(flags > 0).tolist()
        return ", ".join(self._name_classes(labels))

    def list_original_pipelines(self) -> dict[str, object]:
        """Return pipelines that only decode images, and stop other fields at their Joint."""
        pipelines: dict[str, object] = dict.fromkeys(self._storage.fields)
        identity = self._make_identity_joint()
        for name, spec in self._specs.items():
            role = self._find_role(name)
            items = [spec.decoder, *spec.transforms]
            if role == "image":
                items = [item for item in items if isinstance(item, Decode)]
            elif role is not None:
                items = [item for item in items[: items.index(self._members[name])] if item]
            if identity is not None and (role in (*LISTS, "target") or name == self.images[0]):
                items.append(getattr(identity, str(role)))
            if role is not None:
                pipelines[name] = PipelineSpec(self._find_source(name), None, items)
        return pipelines

    def make_tiles(self, sample: Outputs, is_drawn: bool) -> Iterator[Tile]:
        for name in self.images:
            for number, view in enumerate(sample[name]):
                end = self._ends[name][min(number, len(self._ends[name]) - 1)]
                statistics = _find_statistics(end) if is_drawn else None
                if statistics is not None and name_dtype(view.dtype) == "int16":
                    view = to_array(view).view(np.float16)  # FFCV holds float16 as int16.
                tile = Tile(to_uint8_rgb(view, statistics))
                for field, member in self._members.items():
                    _annotate(tile, member, sample[field][min(number, len(sample[field]) - 1)])
                tile.labels = self._name_classes(tile.labels)
                yield tile

    def _name_classes(self, labels: Sequence[object]) -> list[str]:
        names = []
        for label in labels:
            name = self._classes.get(label) if isinstance(label, int) else None
            text = to_ascii(name or str(label))
            names.append(f"class {label} ({text})" if name and "?" in text else text)
        return names

    def _find_source(self, name: str) -> str:
        source = self._specs[name].source
        if isinstance(source, str):
            return source
        specs = self._specs.items()
        holder = next(key for key, spec in specs if source in (spec.decoder, *spec.transforms))
        return self._find_source(holder)

    def _find_role(self, name: str) -> str | None:
        if name in self._members:
            return self._members[name].role
        spec = self._specs[name]
        field = self._storage.fields[self._find_source(name)]
        is_decoded = any(isinstance(item, Decode) for item in (spec.decoder, *spec.transforms))
        is_array = len(field.format.shape) == 3
        is_file = is_decoded and field.written_as is FieldType.BytesField
        return "image" if field.holds_images or is_file or is_array else None

    def _make_identity_joint(self) -> Joint | None:
        for member in self._members.values():
            if member.role in (*POINTS, "target"):
                transform = member.joint.transform
                if hasattr(transform, "processors"):
                    return Joint(copy_with(transform, transforms=[]))
                return Joint(lambda *parts: parts)
        return None


def _annotate(tile: Tile, member: Member, value: Any) -> None:
    if member.role == "mask":
        _add_mask(tile, value)
    elif member.role == "target":
        _add_target(tile, value)
    elif member.role == "labels":
        tile.labels = value.tolist()
    elif member.role in POINTS:
        key = "bboxes" if member.role == "boxes" else "keypoints"
        processor = getattr(member.joint.transform, "processors", {}).get(key)
        settings = vars(processor.params) if processor else {"format": "pascal_voc"}
        format = settings.get("format") or settings["coord_format"]  # AlbumentationsX's name.
        rows = to_array(value).reshape(-1, value.shape[-1])
        if member.role == "boxes":
            tile.boxes = _to_corners(rows[:, :4], format, tile.pixels.shape[:2]).tolist()
        else:
            tile.keypoints = (rows[:, 1::-1] if format == "yx" else rows).tolist()


def _add_target(tile: Tile, target: object) -> None:
    """Add a mask, COCO's annotations or torchvision's dict. Other targets are not drawn."""
    size = tile.pixels.shape[:2]
    if isinstance(target, list):
        notes = [item for item in target if isinstance(item, Mapping) and "bbox" in item]
        boxes = np.reshape([note["bbox"][:4] for note in notes], (-1, 4))
        tile.boxes = _to_corners(boxes, "coco", size).tolist()
        tile.labels = [note.get("category_id", "") for note in notes]
    elif isinstance(target, Mapping):
        boxes = to_array(stored := target.get("boxes", ())).reshape(-1, 4)
        # Plain boxes within 0..1 are DETR's. Those of torchvision v2 know their format.
        plain = "yolo" if (boxes <= 1).all() else "pascal_voc"
        format = _V2_FORMATS.get(stored.format.name, "") if hasattr(stored, "format") else plain
        tile.boxes = _to_corners(boxes, format, size).tolist()
        tile.labels = to_array(target.get("labels", ())).ravel().tolist()
        if "masks" in target:
            _add_mask(tile, target["masks"])
    elif find_kind(target) and size in ((shape := to_array(target).squeeze().shape), shape[1:]):
        _add_mask(tile, target)


def _add_mask(tile: Tile, value: object) -> None:
    """Add a mask, or a stack of instance masks."""
    size = tile.pixels.shape[:2]
    array = to_array(value)
    if array.ndim == 3 and array.shape[1:] == size:
        tile.masks += [array.transpose(1, 2, 0).astype(float)] if len(array) else []
    elif (mask := to_hwc(value)).shape[:2] == size:
        tile.masks.append(mask)
    else:
        warnings.warn("A mask is not drawn, as it differs from its image in size.", stacklevel=1)


def _to_corners(boxes: np.ndarray, format: str, size: tuple[int, ...]) -> np.ndarray:
    """Convert boxes from an albumentations format to x1, y1, x2, y2 in pixels."""
    first = boxes[:, :2]
    second = boxes[:, 2:]
    centred = first - second / 2, first + second / 2
    corners = {"coco": (first, first + second), "yolo": centred, "cxcywh": centred}
    boxes = np.hstack(corners.get(format, (first, second)))
    return boxes * (size[::-1] * 2) if format in ("yolo", "albumentations") else boxes


def _find_statistics(step: Step) -> Statistics | None:
    """Return the mean and standard deviation of the last normalisation up to `step`."""
    for part in walk(step.entry.transform):
        if extends_ffcv(type(part), "NormalizeImage"):
            table = np.asarray(part.lookup_table).view(part.original_dtype).astype(float)
            deviation = 255 / (table[255] - table[0])
            return -table[0] * deviation, deviation
        if found := find_statistics([part]):
            return found
    return _find_statistics(step.source) if step.inputs else None
