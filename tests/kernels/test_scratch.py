"""Large scratch memory is freed, unless image after image needs it."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from ffcv_bridge.compiler.codegen.builder import ProgramBuilder
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.lowering import PixelFormat
from ffcv_bridge.compiler.kernels.vm import scratch


@pytest.mark.parametrize(
    ("runs", "is_kept"),
    [
        ([(0, 40)], False),
        ([(0, 40), (5, 40)], False),
        ([(0, 40), (0.1, 40), (5, 40)], True),
        ([(0, 40), (0.1, 40), (20, 1)], False),
        ([(0, 40), (0.1, 140)], False),
    ],
    ids=["once", "seldom", "often", "no longer", "huge"],
)
def test_large_slots_are_kept_only_while_they_are_needed(monkeypatch, runs, is_kept):
    flip = ProgramBuilder.start(PixelFormat(1)).add((d.Flip(vertical=True),)).finish()

    def measure_largest_slot():
        for seconds, megabytes in runs:
            monkeypatch.setattr(scratch, "time", SimpleNamespace(monotonic=seconds.__float__))
            flip.apply(np.zeros((megabytes, 1 << 20, 1), np.uint8))
        return scratch._thread.view[:, 1].max()

    with ThreadPoolExecutor(1) as thread:  # A new thread has no scratch memory yet.
        assert (thread.submit(measure_largest_slot).result() >= 40 << 20) == is_kept
