"""Every failure of a step reaches the caller, and leaves the loader usable."""

import ctypes
import os
import signal
import threading
import time
import traceback

import numpy as np
import pytest
import torch
import torchvision.transforms as T
from ffcv import transforms as F
from support.loading import collect, in_python, make_loader
from support.operations import InPython

from ffcv_bridge import TransformError
from ffcv_bridge.utils.cores import count_cores


class UnpicklableError(Exception):
    """An exception that cannot be reconstructed from its `args`."""

    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code = code


class FailAt:
    """Calls `fail` for one image."""

    def __init__(self, image, fail, sendable=True):
        self.image, self.fail, self.is_armed = image, fail, True
        self.lock = None if sendable else threading.Lock()

    def __call__(self, image):
        if self.is_armed and np.array_equal(image, self.image):
            self.fail()
        return image


def die_leaving_a_child():
    """The child keeps the worker's connection open for longer than the test's timeout."""
    fork_server = os.getppid()
    if not os.fork():
        while os.path.exists(f"/proc/{fork_server}"):
            time.sleep(0.2)
    os._exit(4)


def throw(error):
    def raise_deep_inside():
        raise error()

    return raise_deep_inside


@pytest.mark.parametrize("sendable", [True, False])
@pytest.mark.parametrize(
    ("error", "cls"),
    [
        (lambda: ValueError("bad luck"), ValueError),
        (StopIteration, StopIteration),
        (SystemExit, SystemExit),
        (lambda: UnpicklableError(code=5), UnpicklableError),
    ],
)
def test_an_exception_names_the_field_the_step_and_the_sample(data, error, cls, sendable):
    step = FailAt(data.small.images[37], throw(error), sendable)
    loader = make_loader(data.small, [in_python(T.ColorJitter()), step, T.Resize(8)], 5)
    seen = []

    with pytest.raises(TransformError, match=r"'image', step 2 \(FailAt\).* sample 37:") as caught:
        seen.extend(labels for _, labels in loader)

    assert len(seen) == 7  # All batches before it arrive.
    assert type(caught.value.__cause__) is cls
    assert "raise_deep_inside" in "".join(traceback.format_exception(caught.value))
    step.is_armed = False
    assert len(collect(loader)) == 100


@pytest.mark.parametrize(
    ("die", "how"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "signal 9.*memory ran out"),
        (lambda: ctypes.string_at(0), "signal 11"),
        (lambda: os._exit(3), "exit code 3"),
        (die_leaving_a_child, "exit code 4"),
    ],
)
def test_a_dead_worker_is_reported_and_replaced(data, die, how):
    step = FailAt(data.small.images[37], die)
    loader = make_loader(data.small, [step])

    with pytest.raises(TransformError, match=f"worker process died.*{how}.*FailAt.*37"):
        collect(loader)

    step.is_armed = False
    assert len(collect(loader)) == 100


@pytest.mark.skipif(count_cores() < 2, reason="It needs two workers.")
def test_a_death_is_reported_while_another_worker_is_stuck(data, tmp_path):
    """So it is when the dead worker held a lock that the others want."""
    is_stuck = tmp_path / "stuck"

    def die():
        while not is_stuck.exists():
            time.sleep(0.01)
        os._exit(3)

    def hang():
        is_stuck.touch()
        time.sleep(999)

    steps = [FailAt(data.small.images[32], die), FailAt(data.small.images[36], hang)]

    with make_loader(data.small, steps) as loader, pytest.raises(TransformError, match="code 3"):
        collect(loader)


def fail_on_short_batches(batch):
    if len(batch) < 8:
        raise StopIteration("too short")
    return batch


class FailingModule(torch.nn.Module):
    def forward(self, batch):
        return fail_on_short_batches(batch)


@pytest.mark.parametrize("step", [InPython(fail_on_short_batches), FailingModule()])
def test_an_exception_on_a_whole_batch_names_its_samples(data, step):
    loader = make_loader(data.small, [F.ToTensor(), step])

    with pytest.raises(TransformError, match=r"step 2.*96, 97, 98, 99: StopIteration: too short"):
        collect(loader)


@pytest.mark.parametrize("step", [F.Cutout(33), InPython(os.getcwd, jit_mode=True)])
def test_a_failure_in_compiled_code_reaches_the_caller(data, step):
    with pytest.raises(TransformError, match=r"step 1.*failed on the batch of samples 0, 1"):
        collect(make_loader(data.small, [step]))


def test_a_result_that_a_batch_cannot_hold_is_named(data):
    odd = data.small.images[37]
    steps = [
        lambda image: image.convert("RGBA" if np.array_equal(image, odd) else "RGB"),
        T.ToTensor(),
    ]

    with pytest.raises(TransformError, match=r"sample 37 is float32 of shape \(4, "):
        collect(make_loader(data.small, steps))


def test_a_custom_operation_is_never_handed_another_size(data):
    loader = make_loader(data.mixed, [T.RandomHorizontalFlip(), InPython(np.copy)], batch_size=1)

    with pytest.raises(TransformError, match=r"set up for uint8 of shape \(255, 241, 3\)"):
        collect(loader)


def test_a_failed_iterator_does_not_pretend_to_be_finished(data):
    batches = iter(make_loader(data.small, [FailAt(data.small.images[7], throw(KeyError))]))
    with pytest.raises(TransformError):
        next(batches)

    with pytest.raises(RuntimeError, match="cut short"):
        next(batches)


def test_a_result_that_cannot_leave_its_worker_names_its_sample(data):
    odd = data.small.images[37]
    steps = [lambda image: threading.Lock() if np.array_equal(image, odd) else image]

    with pytest.raises(TransformError, match="sample 37: TypeError: cannot pickle"):
        collect(make_loader(data.small, steps))
