"""`ffcv-bridge doctor`: checks the installation. Checks that may crash run in a subprocess."""

import contextlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata
from typing import NamedTuple

from ffcv_bridge.utils.installation import HEADLESS, find_remedy

_NEEDED = ("ffcv-bridge", "torch", "numba", "numpy", "pillow")
_OPTIONAL = ("ffcv", "torchvision", "albumentations", "timm", "kornia")
_WHEELS = [f"opencv{extra}-python{gui}" for extra in ("", "-contrib") for gui in ("", "-headless")]

_TRY_FFCV = """
import numpy as np, cv2, ffcv.libffcv as native
jpeg, out = cv2.imencode(".jpg", np.full((8, 8, 3), 99, "u1"))[1], np.zeros((8, 8, 3), "u1")
assert native.imdecode(jpeg, out, 8, 8, 8, 8) == 0 and out.all(), "ffcv cannot decode a JPEG"
print("imports, and its native library decodes")
"""
_TRY_CACHE = """
from ffcv_bridge.compiler.kernels.vm.cache import find_cache_folder
print(find_cache_folder() or "")
"""
_TRY_MEMORY = """
import ctypes
assert ctypes.CDLL(None).memfd_create(b"", 0) >= 0, "no memfd_create"
print("workers can share batches")
"""


class Finding(NamedTuple):
    topic: str
    text: str
    fix: str | None = None
    is_fault: bool = False


def run_doctor() -> bool:
    """Print the result of every check, and return whether none found a fault."""
    faults = 0
    for topic, text, fix, is_fault in _run_checks():
        verdict = "FAULT" if is_fault else "note" if fix else "ok"
        print(f"{verdict:<6}{topic}: {text}", flush=True)
        if fix:
            print(f"      Fix: {fix}")
        faults += is_fault
    print(f"\nFaults: {faults}.")
    return not faults


def _find_versions(names: Iterable[str]) -> dict[str, str]:
    versions = {}
    for name in names:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _list(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items()) or "none"


def _run_check(topic: str, code: str, fix: str | None = None) -> Finding:
    command = [sys.executable, "-P", "-c", code]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    except subprocess.TimeoutExpired:
        return Finding(topic, "importing it hangs", "Check the disk that Python is on", True)
    if done.returncode == 0:
        return Finding(topic, done.stdout.strip().rpartition("\n")[2])
    last_line = done.stderr.strip().rpartition("\n")[2]
    cause = last_line or f"{topic.lower()} crashed ({done.returncode})"
    return Finding(topic, cause, fix or find_remedy(cause), True)


def _run_checks() -> Iterator[Finding]:
    needed = _find_versions(_NEEDED)
    yield Finding("Python", f"{platform.python_version()} on {platform.platform()}")
    yield Finding("Versions", _list(needed))
    if missing := " ".join(name for name in _NEEDED[1:] if name not in needed):
        yield Finding("Versions", f"missing: {missing}", f"pip install {missing}", True)
    yield Finding("Transform libraries", _list(_find_versions(_OPTIONAL)))

    if importlib.util.find_spec("cv2"):
        yield _run_check("OpenCV", "import cv2; print('cv2', cv2.__version__, 'imports')")
    if len(wheels := _find_versions(_WHEELS)) > 1:
        text = f"{_list(wheels)} write the same files, so removing either breaks the other"
        yield Finding("OpenCV wheels", text, HEADLESS, len(set(wheels.values())) > 1)

    if importlib.util.find_spec("ffcv"):
        yield _run_check("FFCV", _TRY_FFCV)
    else:
        yield Finding("FFCV", "not installed. Only its own operations and fields need it")
    for codec in ("jpeg", "png"):
        code = f"import ffcv_bridge.compiler.kernels.{codec}._{codec}; print('imports')"
        yield _run_check(f"{codec.upper()} decoder", code)

    finding = _run_check("Kernel cache", _TRY_CACHE)
    text = "no folder is writable, so each run compiles"
    fix = "Set NUMBA_CACHE_DIR to one that is"
    yield finding if finding.text else Finding(finding.topic, text, fix, True)

    fix = "Allow the memfd_create system call in the container's profile"
    yield _run_check("Shared memory", _TRY_MEMORY, fix)
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    text = f"{free / 1e6:,.0f} MB free. The loader needs none, but the DataLoader in `bench` does"
    yield Finding("/dev/shm", text, "docker run --shm-size=2g" if free < 1e9 else None)
