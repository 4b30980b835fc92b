"""Ctrl-C at any point leaves the program's state, and every loader, as they were."""

import contextlib
import os
import random
import sys
import threading
import traceback

import albumentations as A
import cloudpickle
import cv2
import numba
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from ffcv.pipeline.compiler import Compiler
from ffcv.transforms import ToTensor
from numba.core.compiler_lock import global_compiler_lock
from support.loading import collect, find_locks, in_python, make_loader
from support.operations import InPython

from ffcv_bridge import wrap
from ffcv_bridge.compiler.kernels.gather import gather_rows
from ffcv_bridge.compiler.kernels.vm.functions import NativeFunction
from ffcv_bridge.ffcv_compat import running
from ffcv_bridge.utils.undoing import Undo

# Python ignores an exception in a finalizer, as it would a real interrupt.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

# The files and functions that change global state, and those that talk to workers.
STATE = {"contextlib.py", "redirection.py", "torch_state.py", "undoing.py", "preserving_rng_state"}
WORKERS = {"fork_server.py", "futures.py", "pool.py", "resources.py", "threads.py", "pack"}


def interrupt_everywhere(function, names):
    """Yield each interrupt, raised where Python handles signals: on entry, and after a C call."""
    visited = set()

    def profile(frame, event, _):
        code = frame.f_code
        is_chosen = os.path.basename(code.co_filename) in names or code.co_name in names
        if is_chosen and event in ("call", "c_return"):
            is_shared = code.co_filename == contextlib.__file__  # Tell its callers apart.
            place = code, frame.f_lasti, event, is_shared and frame.f_back.f_code
            if place not in visited:
                visited.add(place)
                raise KeyboardInterrupt

    while True:
        count = len(visited)
        sys.setprofile(profile)
        try:
            function()
        except KeyboardInterrupt as interrupt:
            sys.setprofile(None)
            yield interrupt  # As in a notebook, its traceback is still alive.
        finally:
            sys.setprofile(None)
        if len(visited) == count:
            return


def read_global_state():
    modules = [vars(module) for module in list(sys.modules.values()) if type(module) is type(sys)]
    modes = torch.overrides._get_current_function_mode_stack()
    locks = global_compiler_lock._lock, *find_locks(running)
    return {
        "generators": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]),
        "modes": [mode for mode in modes if mode.is_active],  # torch may push an ended one again.
        "grad": (torch.is_inference_mode_enabled(), torch.is_grad_enabled()),
        "autocast": torch._C._is_any_autocast_enabled(),
        "threads": (torch.get_num_threads(), cv2.getNumThreads(), Compiler.num_threads),
        "proxies": {type(names.get("random")) for names in modules},
        "opencv": cv2.randn,
        "pickled by value": cloudpickle.list_registry_pickle_by_value(),
        "locks": [lock._is_owned() for lock in locks],
    }


@pytest.fixture(autouse=True)
def _drop_ended_modes():
    yield
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()


def report_process(_):
    return np.array([os.getpid()])


def jitter(image):
    return image + np.uint8(random.randrange(2) + torch.randint(2, ()).item())


@pytest.mark.slow
def test_an_interrupted_constructor_changes_nothing(data):
    def construct():
        steps = [A.GaussNoise(p=1), ToTensor(), InPython(torch.clone)]
        make_loader(data.small, steps, 2, indices=range(2)).close()

    construct()
    before, count = read_global_state(), 0

    names = {"_fix_opencv", "fixing_quantile", "generating_for", "hold", "set"}
    for interrupt in interrupt_everywhere(construct, names):
        assert read_global_state() == before, traceback.format_exception(interrupt)
        count += 1

    assert count > 10


def test_an_interrupted_compilation_releases_the_compilers_locks():
    def compile_anew():
        NativeFunction(gather_rows, (numba.int64,) * 5).require()

    compile_anew()
    interrupts = interrupt_everywhere(compile_anew, {"compiler_lock.py"})

    assert {global_compiler_lock._lock._is_owned() for _ in interrupts} == {False}


@pytest.mark.slow
def test_an_interrupted_epoch_changes_nothing_and_harms_no_worker(data):
    other = make_loader(data.small, [report_process], 2, indices=range(2), num_workers=1)
    in_main_process = wrap(T.RandomHorizontalFlip(), per_sample=False)
    steps = [wrap(jitter, input="numpy"), in_python(T.ToTensor()), in_main_process]
    loader = make_loader(data.small, steps, 2, indices=range(2), num_workers=1)
    workers, expected = collect(other), collect(loader)

    with torch.inference_mode(), torch.autocast("cpu"):
        before, count = read_global_state(), 0
        for interrupt in interrupt_everywhere(lambda: list(loader), STATE):
            assert read_global_state() == before, traceback.format_exception(interrupt)
            count += 1

    assert count > 50
    np.testing.assert_equal(collect(other), workers)
    loader.set_epoch(0)
    np.testing.assert_equal(collect(loader), expected)


@pytest.mark.slow
def test_an_interrupted_start_or_end_of_workers_spares_other_loaders(data):
    other = make_loader(data.small, [report_process], 2, indices=range(2), num_workers=1)
    loader = make_loader(data.small, [report_process], 2, indices=range(2), num_workers=1)
    workers = collect(other)

    def restart():
        loader.close()
        iter(loader).close()

    assert sum(1 for _ in interrupt_everywhere(restart, WORKERS)) > 50
    assert not cloudpickle.list_registry_pickle_by_value()
    np.testing.assert_equal(collect(other), workers)
    assert len(collect(loader)) == 2


def test_a_scope_undoes_the_rest_if_one_action_fails():
    state = threading.local()
    state.value = 1

    def change_and_fail():
        with Undo() as undo:
            undo.set(state, "value", 2)
            undo.add(int, "no number")

    with pytest.raises(ValueError, match="no number"):
        change_and_fail()
    assert state.value == 1
