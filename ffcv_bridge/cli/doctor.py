"""`ffcv-bridge doctor`: checks the installation. Checks that may crash run in a subprocess."""

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

from ffcv_bridge.utils.installation import HEADLESS, find_remedy

_NEEDED = ("ffcv-bridge", "torch", "numba", "numpy", "pillow")
_OPTIONAL = ("ffcv", "torchvision", "albumentations", "timm", "kornia")
_WHEELS = [
    f"opencv{contrib}-python{gui}" for contrib in ("", "-contrib") for gui in ("", "-headless")
]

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
_TRY_MEMORY = "import ctypes; assert ctypes.CDLL(None).memfd_create(b'', 0) >= 0, 'no memfd_create'"


@dataclass(frozen=True)
class Finding:
    topic: str
    text: str
    fix: str | None = None
    is_fault: bool = False


def run_doctor() -> bool:
    """Print the result of every check, and return whether none found a fault."""
    faults = 0
    for check in (_check_versions, _check_opencv, _check_native, _check_cache, _check_memory):
        for finding in check():
            verdict = "FAULT" if finding.is_fault else "note" if finding.fix else "ok"
            print(f"{verdict:<6}{finding.topic}: {finding.text}", flush=True)
            print(f"      Fix: {finding.fix}\n" * bool(finding.fix), end="")
            faults += finding.is_fault
    print(f"\nFaults: {faults}.")
    return not faults


def _find_versions(names: tuple[str, ...] | list[str]) -> dict[str, str]:
    versions = {}
    for name in names:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions


def _list(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items()) or "none"


def _run_check(topic: str, code: str, fix: str | None = None) -> Finding:
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", code], capture_output=True, text=True, timeout=300
        )
    except subprocess.TimeoutExpired:
        return Finding(topic, "importing it hangs", "Check the disk that Python is on", True)
    if done.returncode == 0:
        return Finding(topic, done.stdout.strip().rpartition("\n")[2])
    cause = (
        done.stderr.strip().rpartition("\n")[2] or f"{topic.lower()} crashed ({done.returncode})"
    )
    return Finding(topic, cause, fix or find_remedy(cause), True)


def _check_versions() -> Iterator[Finding]:
    needed = _find_versions(_NEEDED)
    yield Finding("Python", f"{platform.python_version()} on {platform.platform()}")
    yield Finding("Versions", _list(needed))
    if missing := " ".join(name for name in _NEEDED[1:] if name not in needed):
        yield Finding("Versions", f"missing: {missing}", f"pip install {missing}", True)
    yield Finding("Transform libraries", _list(_find_versions(_OPTIONAL)))


def _check_opencv() -> Iterator[Finding]:
    if importlib.util.find_spec("cv2"):
        yield _run_check("OpenCV", "import cv2; print('cv2', cv2.__version__, 'imports')")
    if len(wheels := _find_versions(_WHEELS)) > 1:
        text = f"{_list(wheels)} write the same files, so removing either breaks the other"
        yield Finding("OpenCV wheels", text, HEADLESS, len(set(wheels.values())) > 1)


def _check_native() -> Iterator[Finding]:
    if importlib.util.find_spec("ffcv"):
        yield _run_check("FFCV", _TRY_FFCV)
    else:
        yield Finding("FFCV", "not installed. Only its own operations and fields need it")
    yield _run_check(
        "JPEG decoder", "import ffcv_bridge.compiler.kernels.jpeg._jpeg; print('imports')"
    )
    yield _run_check(
        "PNG decoder", "import ffcv_bridge.compiler.kernels.png._png; print('imports')"
    )


def _check_cache() -> Iterator[Finding]:
    finding = _run_check("Kernel cache", _TRY_CACHE)
    text = "no folder is writable, so each run compiles"
    fix = "Set NUMBA_CACHE_DIR to one that is"
    yield finding if finding.text else Finding(finding.topic, text, fix, True)


def _check_memory() -> Iterator[Finding]:
    fix = "Allow the memfd_create system call in the container's profile"
    yield _run_check("Shared memory", f"{_TRY_MEMORY}; print('workers can share batches')", fix)
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    text = f"{free / 1e6:,.0f} MB free. The loader needs none, but the DataLoader in `bench` does"
    yield Finding("/dev/shm", text, "docker run --shm-size=2g" if free < 1e9 else None)
