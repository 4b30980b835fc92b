"""Resets torch's thread-local state to the defaults while loader code runs on the caller's thread.

torch keeps autocast, inference mode and the default device for each thread. A training loop may
have set any of them around `iter()` or `next()`, and a batch must not depend on that.
"""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from pathlib import Path

import torch

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC.
_WORTH_OPENMP = 1 << 24  # Bytes. Less is processed in about the time that OpenMP's threads spin.


@contextmanager
def default_torch_state() -> Iterator[None]:
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())  # Leaving inference mode turns gradients on.
        for device_type in ("cpu", "cuda") if torch._C._is_any_autocast_enabled() else ():
            if device_type == "cpu" or torch.cuda.is_available():
                stack.enter_context(torch.autocast(device_type, enabled=False))
        if not torch.empty(0).is_cpu:
            stack.enter_context(torch.device("cpu"))
        # In a forked child, OpenMP would wait for threads that exist only in the parent.
        if _is_fork(os.getpid()) and (threads := torch.get_num_threads()) > 1:
            torch.set_num_threads(1)
            stack.callback(torch.set_num_threads, threads)
        yield


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Keep this thread's torch operations on this thread. Other threads are not affected.

    OpenMP's threads spin for milliseconds after each operation, on cores that the pool needs.
    """
    threads, set_threads = torch.get_num_threads(), _find_openmp_setter()
    try:
        set_threads(1)
        yield
    finally:
        set_threads(threads)


def threads_for(value: object) -> AbstractContextManager[None]:
    """Like `one_torch_thread`, unless one thread would take too long over `value`."""
    is_large = isinstance(value, torch.Tensor) and value.numel() * value.itemsize >= _WORTH_OPENMP
    return nullcontext() if is_large else one_torch_thread()


@cache
def _find_openmp_setter() -> Callable[[int], object]:
    """Unlike `torch.set_num_threads`, OpenMP's own function changes nothing process-wide."""
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", lambda _: None)


@cache
def _is_fork(process: int) -> bool:
    try:
        flags = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)
