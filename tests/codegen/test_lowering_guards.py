"""Mistakes in a new description or kernel are caught before they can corrupt memory."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
from support.loading import start_script

from ffcv_bridge.compiler.codegen.builder import ProgramBuilder
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.descriptions import Declined
from ffcv_bridge.compiler.kernels.lowering import PixelFormat
from ffcv_bridge.compiler.kernels.vm.frame import FRAME, Status
from ffcv_bridge.compiler.kernels.vm.jit import kernel
from ffcv_bridge.compiler.kernels.vm.machine import Program
from ffcv_bridge.compiler.kernels.vm.scratch import allocate


def test_more_parameters_than_a_frame_holds_are_declined():
    too_many = d.Warp(8, 8, (0,) * 15)

    with pytest.raises(Declined, match=r"17 parameters.*at most 16"):
        ProgramBuilder.start(PixelFormat(3)).add((too_many,))


def test_a_description_must_declare_its_size_and_channels():
    class Tile(d.Description):
        pass

    with pytest.raises(TypeError, match=r"count_channels.*find_size"):
        Tile()


def test_a_description_with_no_lowering_is_declined():
    class Sepia(d.SameShape):
        pass

    with pytest.raises(Declined, match="no kernel for Sepia"):
        ProgramBuilder.start(PixelFormat(3)).add((Sepia(),))


def test_a_table_of_another_shape_is_declined():
    with pytest.raises(Declined, match="one value for each"):
        ProgramBuilder.start(PixelFormat(3)).add((d.LookUpTable(lambda image: image[..., :1]),))


@kernel(count=int, size=int)
def allocate_many(frame, settings):
    for _ in range(settings.count):
        allocate(frame, settings.size)


@pytest.mark.parametrize(
    ("count", "size", "status"),
    [(8, 64, Status.OK), (9, 64, Status.OUT_OF_MEMORY), (1, 1 << 60, Status.OUT_OF_MEMORY)],
)
def test_a_kernel_ends_at_an_allocation_that_fails(count, size, status):
    frames = np.zeros(2, FRAME)

    Program([allocate_many(count=count, size=size)] * 2).run(frames)

    assert frames["status"].tolist() == [status] * 2


def test_a_kernel_that_returns_a_status_only_sometimes_is_refused():
    @kernel()
    def fail_sometimes(frame, settings):
        return Status.EMPTY if frame.channels else None

    with pytest.raises(TypeError, match="fail_sometimes must return an integer always, or never"):
        Program([fail_sometimes()])


OVERRUN = """
    import sys
    import numpy as np
    from support import guard_pages
    from ffcv_bridge.compiler.kernels.vm.frame import FRAME
    from ffcv_bridge.compiler.kernels.vm.intrinsics import pointer
    from ffcv_bridge.compiler.kernels.vm.jit import kernel
    from ffcv_bridge.compiler.kernels.vm.machine import Program
    from ffcv_bridge.compiler.kernels.vm.scratch import allocate

    @kernel(position=int)
    def write_at(frame, settings):
        pointer(allocate(frame, 64), np.uint8)[settings.position] = 1

    guard_pages.install()
    for position in (191, 192):  # A kernel may run two cache lines over.
        Program([write_at(position=position)]).run(np.zeros(1, FRAME))
        print(position, flush=True)
"""


@pytest.mark.slow
def test_guard_pages_stop_a_kernel_at_the_first_byte_out_of_bounds(tmp_path):
    folders = os.pathsep.join(map(str, Path(__file__).parents[1:3]))
    script = start_script(tmp_path, OVERRUN, PYTHONPATH=folders)

    output, errors = script.communicate(timeout=200)

    assert (output, script.returncode) == ("191\n", -signal.SIGSEGV), errors
