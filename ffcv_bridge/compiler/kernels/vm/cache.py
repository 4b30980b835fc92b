"""The folder of compiled functions, and the locks by which processes divide the compiling.

An entry's name holds a digest of all that goes into its code, so a name always means the same code,
and any number of processes and machines can share a folder. No failure here is an error: it only
makes a process compile for itself.
"""

import contextlib
import fcntl
import hashlib
import os
import pickle
import tempfile
import uuid
from functools import cache
from pathlib import Path

import numba
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from ffcv_bridge.utils.undoing import Undo

_CHECKSUM_BYTES = 32


@cache
def _search_folders() -> tuple[list[Path], Path | None]:
    """Return the folders to read, and the last of them if it is writable."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    parents = [numba.config.CACHE_DIR, Path(__file__).parents[1] / "__pycache__"]
    if os.path.isabs(home):  # For a user with no home, "~" stays as it is.
        parents.append(Path(home, "numba"))
    folders = [Path(os.path.abspath(parent), "ffcv_bridge") for parent in parents if parent]
    for count, folder in enumerate(folders, 1):
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return folders[:count], folder
    return folders, None


def find_cache_folder() -> Path | None:
    """Return the folder that entries are written to, or None if no folder is writable."""
    return _search_folders()[1]


def has_entry(name: str) -> bool:
    return any(os.path.exists(folder / name) for folder in _search_folders()[0])


def load_entry(name: str) -> CompileResult | None:
    """Load an entry's code, unless it is missing or damaged. Hold Numba's compiler lock."""
    for folder in _search_folders()[0]:
        try:
            content = (folder / name).read_bytes()
        except OSError:
            continue
        if hashlib.sha256(content[_CHECKSUM_BYTES:]).digest() == content[:_CHECKSUM_BYTES]:
            rtsys.initialize(cpu_target.target_context)  # It defines symbols that the code may use.
            with contextlib.suppress(Exception):  # Such as the import of a module that has gone.
                parts = pickle.loads(content[_CHECKSUM_BYTES:])
                return CompileResult._rebuild(cpu_target.target_context, *parts)
    return None


def save_entry(name: str, result: CompileResult) -> None:
    folder = find_cache_folder()
    if folder is None or result.library.has_dynamic_globals:  # Those are this process's addresses.
        return
    content = numba.core.serialize.dumps(result._reduce())
    partial = folder / f"{uuid.uuid4().hex}.partial"
    with contextlib.suppress(OSError), Undo() as undo:
        undo.add(_remove, partial)
        partial.write_bytes(hashlib.sha256(content).digest() + content)
        partial.replace(folder / name)


def claim(name: str, undo: Undo) -> bool:
    """Lock `name` until `undo` ends. Returns False, without waiting, if another process has it.

    The system releases the lock when its process dies, and a forked child does not inherit it.
    """
    if (folder := find_cache_folder()) is None:
        return True
    path = folder / f"{name}.lock"
    try:
        file = path.open("ab")
    except OSError:
        return True
    undo.add(file.close)
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:  # The file system has no locks.
        pass
    undo.add(_remove, path)
    return True


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
