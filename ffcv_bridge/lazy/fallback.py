"""Takes a sample that does not fit a program through that program's transforms, in their library.

A program is compiled for the dtype and channels of the probe samples. A library takes any image.
"""

import pickle
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ffcv_bridge.adapters.calling.calls import Call, CallFailed, Chain, share_generators
from ffcv_bridge.compiler.codegen.picks import find_picked, make_picks
from ffcv_bridge.compiler.ir.descriptions import Pick
from ffcv_bridge.compiler.kernels.vm.draws import derive
from ffcv_bridge.utils.errors import SampleError, describe_exception
from ffcv_bridge.utils.trees import copy_sample
from ffcv_bridge.utils.undoing import Undo


class LibraryStep(NamedTuple):
    call: Call
    site: str
    salt: int
    picks: Sequence[Pick]


class Fallback:
    """Any thread may use it, as each loads transforms of its own when it first needs them."""

    def __init__(self, pickled_steps: bytes) -> None:
        self._pickled_steps = pickled_steps
        self._local = threading.local()

    def apply(self, sample: Any, key: int, refusal: SampleError) -> Any:
        """Return the result for a borrowed sample. Raises `refusal` if there is none."""
        if not hasattr(self._local, "loaded"):
            self._local.loaded = self._load()
        if self._local.loaded is None:
            raise refusal
        steps, picks, chain = self._local.loaded
        own = np.array([key], np.uint64)
        keys = [
            derive(own, np.uint64(step.salt)).item() if find_picked(its_picks, own)[0] else None
            for step, its_picks in zip(steps, picks, strict=True)
        ]
        try:
            with Undo(), chain.preserving_rng_state():
                return chain.apply(copy_sample(sample), keys)
        except CallFailed as failed:
            before, after, remedy = refusal.args
            cause = failed.__cause__ or failed
            after += f" {steps[failed.position].site} also failed on it in its library"
            raise SampleError(before, f"{after}: {describe_exception(cause)}.", remedy) from cause

    def _load(self) -> tuple[list[LibraryStep], list[Any], Chain] | None:
        """None for the user's own code, whose draws would disturb the global generators."""
        try:
            steps = pickle.loads(self._pickled_steps)
        except Exception:  # A worker may be unable to import one of the user's classes.
            return None
        share_generators([step.call.transform for step in steps])
        chain = Chain([step.call for step in steps])
        if not chain.generators.is_library_code:
            return None
        return steps, [make_picks(step.picks) for step in steps], chain
