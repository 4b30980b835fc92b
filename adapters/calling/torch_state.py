"""Resets torch's thread-local state to the defaults while loader code runs on the caller's thread.

torch keeps autocast, inference mode and the default device for each thread. A training loop may
have set any of them around `iter()` or `next()`, and a batch must not depend on that.
"""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from ffcv_bridge.utils.undoing import Undo

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC.
_WORTH_OPENMP = 1 << 24  # Bytes. Less is processed in about the time that OpenMP's threads spin.


@contextmanager
def default_torch_state() -> Iterator[None]:
    # torch's own context managers are not used, as Ctrl-C can leave them half entered.
    with Undo() as undo:
        if torch.is_inference_mode_enabled():
            # A guard acts from its creation until it is freed, and restores the gradient mode too.
            # `extend` creates and stores it with no Python code, and so no interrupt, in between.
            guards: list[torch._C._InferenceMode] = []
            undo.add(guards.clear)
            guards.extend(map(torch._C._InferenceMode, [False]))
            guards[0].__enter__()
            torch.set_grad_enabled(False)  # Leaving inference mode turns gradients on.
        for device_type in ("cpu", "cuda") if torch._C._is_any_autocast_enabled() else ():
            _disable_autocast(undo, device_type)
        if not torch.empty(0).is_cpu:
            push_mode(undo, DeviceContext("cpu"))
        # In a forked child, OpenMP would wait for threads that exist only in the parent.
        if is_fork() and (threads := torch.get_num_threads()) > 1:
            undo.add(torch.set_num_threads, threads)
            torch.set_num_threads(1)
        yield


def push_mode(undo: Undo, mode: TorchFunctionMode) -> None:
    """Apply a function mode on this thread until `undo` ends."""
    undo.add(_pop_modes, torch._C._len_torch_function_stack())
    torch._C._push_on_torch_function_stack(mode)


def _pop_modes(kept: int) -> None:
    while torch._C._len_torch_function_stack() > kept:
        torch._C._pop_torch_function_stack()


def _disable_autocast(undo: Undo, device_type: str) -> None:
    if hasattr(torch, "get_autocast_dtype"):
        is_enabled = torch.is_autocast_enabled(device_type)
        enable: Callable[..., None] = partial(torch.set_autocast_enabled, device_type)
    elif device_type == "cpu":  # Before torch 2.4, each device type has its own functions.
        is_enabled = torch.is_autocast_cpu_enabled()
        enable = torch.set_autocast_cpu_enabled
    else:
        is_enabled = torch.is_autocast_enabled()
        enable = torch.set_autocast_enabled
    undo.add(enable, is_enabled)
    enable(False)


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Keep this thread's torch operations on this thread. Other threads are not affected.

    OpenMP's threads spin for milliseconds after each operation, on cores that the pool needs.
    """
    set_threads = _find_openmp_setter()
    with Undo() as undo:
        undo.add(set_threads, torch.get_num_threads())
        set_threads(1)
        yield


def threads_for(value: object) -> AbstractContextManager[None]:
    """Like `one_torch_thread`, unless one thread would take too long over `value`."""
    is_large = isinstance(value, torch.Tensor) and value.numel() * value.itemsize >= _WORTH_OPENMP
    return nullcontext() if is_large else one_torch_thread()


@cache
def _find_openmp_setter() -> Callable[[int], object]:
    """Unlike `torch.set_num_threads`, OpenMP's own function changes nothing process-wide."""
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", lambda _: None)


def is_fork() -> bool:
    """Whether this process is a forked copy of another."""
    return _is_fork(os.getpid())


@cache
def _is_fork(process: int) -> bool:
    try:
        flags = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)
