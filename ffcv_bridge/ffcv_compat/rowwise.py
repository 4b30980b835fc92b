"""Runs FFCV's built-in per-sample operations one sample at a time.

Each sample's draws are then seeded by its own key, and the work runs on our threads, not Numba's.
"""

import copy
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numba
import numpy as np
import torch
from ffcv import transforms
from ffcv.pipeline.allocation_query import AllocationQuery
from ffcv.pipeline.operation import Operation
from ffcv.pipeline.state import State

from ffcv_bridge.adapters.calling.conversion import Conversion
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH
from ffcv_bridge.compiler.ir.samples import to_tensor
from ffcv_bridge.compiler.ir.spec import CPU, SampleSpec
from ffcv_bridge.ffcv_compat.running import allocate, apply_state, generating_for, to_state
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.entries import Entry
from ffcv_bridge.loading.plan.graph import Step, make_step
from ffcv_bridge.loading.plan.infer.conversions import (
    apply_task,
    reporting_setup_errors,
    skip_conversion,
    to_jit_array,
)
from ffcv_bridge.loading.runtime.batch import InFlightBatch, Pending
from ffcv_bridge.loading.runtime.tasks.base import (
    DescribedTask,
    Placement,
    describe_batch,
    make_step_error,
)
from ffcv_bridge.loading.sampling.keys import derive_step_keys
from ffcv_bridge.utils.caching import cached_property

# These accept images of any size, so later steps must not assume that the batch is one array. Their
# probes are made with NumPy, as Numba takes a second to compile each operation.
_ANY_SIZE = transforms.RandomHorizontalFlip, transforms.RandomTranslate, transforms.NormalizeImage


@dataclass(frozen=True)
class Traits:
    draws: bool
    in_place: bool
    needs_rgb: bool = False  # It would read or write out of bounds on anything but uint8 RGB.
    needs_colour: bool = False  # The same, on fewer than three channels.


ROWWISE = {
    transforms.Cutout: Traits(draws=True, in_place=True),
    transforms.NormalizeImage: Traits(draws=False, in_place=False, needs_rgb=True),
    transforms.Poison: Traits(draws=False, in_place=True),
    transforms.RandomBrightness: Traits(draws=True, in_place=True),
    transforms.RandomContrast: Traits(draws=True, in_place=True, needs_colour=True),
    transforms.RandomHorizontalFlip: Traits(draws=True, in_place=False),
    transforms.RandomResizedCrop: Traits(draws=True, in_place=False, needs_rgb=True),
    transforms.RandomSaturation: Traits(draws=True, in_place=True, needs_colour=True),
    transforms.RandomTranslate: Traits(draws=True, in_place=True),
    transforms.ReplaceLabel: Traits(draws=False, in_place=True),
}


def _freeze(operation: Operation) -> Operation:
    """Return a copy with the current settings and no references to a dataset."""
    frozen = copy.copy(operation)
    frozen.field = frozen.metadata = frozen.memory_read = None
    if isinstance(frozen, transforms.RandomResizedCrop):  # Numba can take tuples but not lists.
        frozen.scale = tuple(frozen.scale)
        frozen.ratio = tuple(frozen.ratio)
    return frozen


@lru_cache(maxsize=64)
def _compile_loop(pickled_operation: bytes) -> Callable[..., None]:
    """Operations with the same settings share their code, in all loaders."""
    operation = pickle.loads(pickled_operation)
    with generating_for(threads=1):
        function = operation.generate_code()
    draws = ROWWISE[type(operation)].draws
    with_indices = hasattr(function, "with_indices")
    apply = numba.njit(function, fastmath=True, nogil=True, error_model="numpy")

    def loop(samples: np.ndarray, memory: Any, indices: np.ndarray, keys: np.ndarray) -> None:
        for i in range(len(samples)):
            if draws:
                np.random.seed(keys[i] >> np.uint64(32))
            if with_indices:
                apply(samples[i : i + 1], memory[i : i + 1], indices[i : i + 1])
            else:
                apply(samples[i : i + 1], memory[i : i + 1])

    return numba.njit(loop, nogil=True)


class RunRowwise(DescribedTask):
    placement = Placement.POOL

    def __init__(self, site: str, salt: int, frozen: Operation) -> None:
        self._site = site
        self._salt = salt
        self._operation = frozen
        self._traits = ROWWISE[type(frozen)]

    @cached_property
    def _loop(self) -> Callable[..., None]:
        return _compile_loop(pickle.dumps(self._operation))

    def read(self) -> d.Reading | None:
        operation = self._operation
        if isinstance(operation, transforms.RandomHorizontalFlip):
            return d.sometimes(float(operation.flip_prob), d.Flip(False))
        is_translation = isinstance(operation, transforms.RandomTranslate)
        if is_translation and operation.padding in range(1 << 16):
            fill = np.broadcast_to(operation.fill, 3).astype(np.uint8).tolist()
            top, left = (e.integer(-int(operation.padding), int(operation.padding)) for _ in "yx")
            return (d.Crop(d.Box(HEIGHT, WIDTH, top, left), d.Border(fill=tuple(fill))),)
        if isinstance(operation, transforms.NormalizeImage):
            table = operation.lookup_table
            return (d.LookUpTable(lambda image: to_tensor(table[image.numpy(), np.arange(3)])),)
        return None

    def run(self, batch: InFlightBatch, value: np.ndarray) -> Pending:
        try:
            state = State(True, torch.device("cpu"), value.shape[1:], value.dtype)
            query = _declare(self._operation, state)[1]
        except Exception as error:
            raise make_step_error(self._site, error, describe_batch(batch)) from error
        memory = value if query is None else allocate(batch, query)
        indices = batch.indices.astype(np.int64)
        keys = derive_step_keys(batch.keys, self._salt)

        loop = self._loop

        def run_rows(rows: slice) -> None:
            try:
                loop(value[rows], memory[rows], indices[rows], keys[rows])
            except Exception as error:
                raise make_step_error(self._site, error, describe_batch(batch)) from error

        return batch.spread(run_rows, lambda _: value if self._traits.in_place else memory)


def _declare(frozen: Operation, state: State) -> tuple[State, AllocationQuery | None]:
    """Call `declare_state_and_memory`, after the input checks that FFCV leaves out."""
    traits = ROWWISE[type(frozen)]
    channels = state.shape[2] if len(state.shape) == 3 else 0
    if traits.needs_rgb and (state.dtype != np.uint8 or channels != 3):
        raise TypeError("it takes uint8 RGB images")
    if traits.needs_colour and channels < 3:
        raise TypeError("it takes RGB images")
    if np.size(getattr(frozen, "fill", 0)) not in (1, *state.shape[-1:]):
        raise TypeError("its fill must have one value for each channel")
    if isinstance(frozen, transforms.RandomResizedCrop):
        _check_crop(frozen, *state.shape[:2])
    return frozen.declare_state_and_memory(state)


def _check_crop(crop: Operation, height: int, width: int) -> None:
    """Reject an empty crop or result. FFCV would pass it to OpenCV, which aborts the process."""
    if crop.size < 1:
        raise ValueError("its size must be at least 1")
    narrowest = min(crop.ratio)
    widest = max(crop.ratio)
    if not (narrowest > 0 and round(width / narrowest) > 0 and round(height * widest) > 0):
        raise ValueError(f"no crop of {height} x {width} pixels has a ratio within {crop.ratio}")


def _is_rgb(spec: SampleSpec) -> bool:
    is_plain = spec.device == CPU and spec.pil_mode in (None, "RGB")
    return is_plain and spec.is_uint8_image and spec.channels == 3


def infer_rowwise(context: Context, entry: Entry, source: Step) -> Step:
    array, before = to_jit_array(context, source)
    with reporting_setup_errors(entry, before):
        frozen = _freeze(entry.transform)
        after = apply_state(before, _declare(frozen, to_state(before))[0])
    if isinstance(frozen, transforms.NormalizeImage):
        holds_bits = frozen.original_dtype == np.float16
        after = replace(after, encoding="float16_bits" if holds_bits else "plain")
    task = RunRowwise(entry.site, entry.salt, frozen)
    if not (isinstance(frozen, _ANY_SIZE) and _is_rgb(source.spec) and before.layout == "hwc"):
        return apply_task(context, entry, array, task, after, str(before))

    def make_probe() -> list[np.ndarray]:
        images = map(Conversion("numpy", given.spec.layout), given.probe)
        if isinstance(frozen, transforms.NormalizeImage):
            return [frozen.lookup_table[image, np.arange(3)] for image in images]
        return list(images)

    given = skip_conversion(array)
    after = replace(after, is_batch=False)
    return make_step(entry, [array], task, after, make_probe, str(before))
