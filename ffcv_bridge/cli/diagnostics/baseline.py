"""The benchmark's baseline: a `DataLoader` that runs the same transforms on the same bytes."""

import io
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, Dataset, default_collate

from ffcv_bridge.adapters.calling.calls import Chain
from ffcv_bridge.beton.reading.checks import JPEG
from ffcv_bridge.beton.reading.storage import StoredField
from ffcv_bridge.cli.diagnostics.planning import open_context
from ffcv_bridge.loading.plan.actions import CallEach
from ffcv_bridge.loading.plan.entries import (
    ParseValue,
    WrappedTransform,
    is_operation,
    name_operation,
)
from ffcv_bridge.loading.plan.graph import Step
from ffcv_bridge.loading.plan.infer.decoding import find_value_parser
from ffcv_bridge.loading.plan.infer.traversal import infer
from ffcv_bridge.loading.plan.parse.pipelines import parse
from ffcv_bridge.loading.plan.parse.specs import PipelineSpec
from ffcv_bridge.loading.runtime.tasks.arrange import GetItem
from ffcv_bridge.loading.runtime.tasks.joint import MatchSizes, Pluck, standardise_masks
from ffcv_bridge.loading.runtime.tasks.python import CallOnBatch
from ffcv_bridge.loading.steps import Decode, Views
from ffcv_bridge.utils.errors import PipelineError
from ffcv_bridge.utils.ffcv_classes import extends_ffcv
from ffcv_bridge.utils.trees import list_leaves, map_leaves

_RESIZING = "CenterCropRGBImageDecoder", "RandomResizedCropRGBImageDecoder", "RandomResizedCrop"
_KEPT = "ModuleWrapper", "BytesDecoder"
_ARRANGING = ("Decoder", "ToTensor", "ToTorchImage", "ToDevice", "Squeeze")


def _limit_opencv(_: int) -> None:
    """Disable OpenCV's threads, which would compete with the other DataLoader workers."""
    if opencv := sys.modules.get("cv2"):
        opencv.setNumThreads(0)


class Baseline(Dataset[list[object]]):
    """A pipeline without FFCV's operations. Raises `PipelineError` if the rest cannot work."""

    def __init__(self, path: Path, pipelines: Mapping[str, object], indices: np.ndarray) -> None:
        self.left_out: list[str] = []  # FFCV's operations, and whole-batch transforms.
        with open_context(path, pipelines) as (specs, context):
            assert context.storage is not None
            stripped = {name: self._strip_spec(spec) for name, spec in specs.items()}
            graph = infer(parse(stripped, context.storage.fields), replace(context, compile=False))
        self._work = {step: self._find_work(step) for step in graph.steps}
        self._outputs = list_leaves(graph.outputs)
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, position: int) -> list[object]:
        values: dict[Step, object] = {}
        for step, work in self._work.items():
            inputs = [values[source] for source in step.inputs]
            values[step] = work(*inputs) if inputs else work(self._indices[position])
        return [_prepare_for_collation(step, values[step]) for step in self._outputs]

    def make_loader(self, batch_size: int, workers: int) -> DataLoader[list[object]]:
        return DataLoader(
            self,
            batch_size,
            num_workers=workers,
            collate_fn=self._collate,
            persistent_workers=True,
            worker_init_fn=_limit_opencv,
            multiprocessing_context="fork",
        )

    def _collate(self, samples: list[list[object]]) -> list[object]:
        parts = zip(self._outputs, zip(*samples, strict=True), strict=True)
        return [part if step.spec.output.is_ragged else _stack(part) for step, part in parts]

    def _strip_spec(self, spec: PipelineSpec) -> PipelineSpec:
        if not isinstance(spec.source, str):
            raise PipelineError("it has a branch.")
        return PipelineSpec(spec.source, None, self._strip([spec.decoder, *spec.transforms]))

    def _strip(self, items: object) -> list[object]:
        kept: list[object] = []
        for item in items if isinstance(items, list | tuple) else [items]:
            name = name_operation(item) or type(item).__name__
            is_kept = isinstance(item, WrappedTransform) or extends_ffcv(type(item), *_KEPT)
            if extends_ffcv(type(item), *_RESIZING):
                raise PipelineError(f"a DataLoader has no {name}.")
            if is_operation(item) and not is_kept:
                self.left_out += [] if name.endswith(_ARRANGING) else [name]
            elif isinstance(item, Views):
                kept.append(Views(*map(self._strip, item.views)))
            elif item is not None:
                kept.append(item)
        return kept

    def _find_work(self, step: Step) -> Callable[..., object]:
        """Return what the step does to one sample. A decoder takes the sample's index."""
        task = step.action
        if not step.inputs:
            stored = step.entry.stored
            decoder = step.entry.transform
            assert stored is not None
            if (parse_value := find_value_parser(stored, decoder)) is not None:
                return lambda index: parse_value(stored.read_bytes(index))
            return partial(_read, stored, decoder) if step.rows else int
        if isinstance(task, CallEach):
            return partial(Chain([task.call]).apply, keys=None)
        if isinstance(task, GetItem | Pluck):
            return lambda parts: parts[task.number]
        if isinstance(task, MatchSizes):
            return lambda sample, _: standardise_masks(sample, 0) if task.holds_masks else sample
        self.left_out += [step.entry.name] if isinstance(task, CallOnBatch) else []
        return lambda *parts: parts if len(parts) > 1 else parts[0]


def _read(field: StoredField, decoder: object, index: int) -> object:
    """Read one sample as a typical Dataset would."""
    if field.extents is None:
        number = field.metadata[index : index + 1].copy()
        return number.item() if isinstance(decoder, Decode | ParseValue) else number
    content = field.read_bytes(index)
    metadata = field.metadata[index]
    if field.holds_images and metadata["mode"] != JPEG:
        return Image.frombytes("RGB", (int(metadata["width"]), int(metadata["height"])), content)
    if field.holds_images or isinstance(decoder, Decode):
        image = Image.open(io.BytesIO(content))
        mode = getattr(decoder, "mode", "RGB")
        return image if mode in (None, image.mode) else image.convert(mode)
    if field.holds_bytes:
        return np.frombuffer(content.ljust(field.extents.sizes.max(), b"\0"), np.uint8).copy()
    return np.frombuffer(content, field.format.dtype).reshape(field.format.shape).copy()


def _stack(samples: tuple[object, ...]) -> object:
    """Samples that cannot be collated stay a list, as with a detector's `collate_fn`."""
    try:
        return default_collate(list(samples))
    except (LookupError, RuntimeError, TypeError):
        return list(samples)


def _prepare_for_collation(step: Step, value: Any) -> object:
    if step.spec.output.is_ragged:
        return value.tolist()
    return map_leaves(lambda leaf: np.array(leaf) if isinstance(leaf, Image.Image) else leaf, value)
