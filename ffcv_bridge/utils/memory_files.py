"""Files in memory that processes share. They have no name, so they cannot outlive their users."""

import ctypes
import mmap
import os
import weakref
from typing import Any

import numpy as np

from ffcv_bridge.utils.errors import explain_os_error

_MFD_CLOEXEC = 1
_MAP_NORESERVE = 0x4000

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t


class OpenFile:
    """A file descriptor that is closed when this object is garbage-collected."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False


def create_memory_file() -> int:
    """Like `os.memfd_create`, which is missing from Pythons built against an old libc."""
    descriptor = _libc.memfd_create(b"ffcv-bridge", _MFD_CLOEXEC)
    if descriptor < 0:
        error = _read_error()
        raise explain_os_error(error, "create the memory that workers share")
    return descriptor


def map_file(file: OpenFile, shares_writes: bool, size: int) -> np.ndarray:
    """Return the file's bytes. Python's mmap would keep a descriptor for each mapping."""
    length = ctypes.c_size_t(size)
    flags = mmap.MAP_SHARED if shares_writes else mmap.MAP_PRIVATE | _MAP_NORESERVE
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address = _libc.mmap(None, length, access, flags, file.descriptor, ctypes.c_long(0))
    if address == -1:
        raise _read_error()
    memory: Any = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, ctypes.c_void_p(address), length).atexit = False
    return np.frombuffer(memory, np.uint8)


def prefault(memory: np.ndarray) -> None:
    """Allocate the pages of a new mapping in one call, if the kernel is Linux 5.14 or later."""
    populate_write = 23
    _libc.madvise(ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(len(memory)), populate_write)


def _read_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
