"""Runs whole scripts, each in its own process."""

import os
import signal
import time

import psutil
import pytest
from support.loading import finish_script, start_script

pytestmark = pytest.mark.slow

ENDLESS = """
    import signal, sys, time
    from ffcv_bridge import Loader

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.

    def slow(image):
        time.sleep(600 * ("fb-stuck" in __import__("os").listdir()))
        return image

    loader = Loader(sys.argv[1], 4, 2, pipelines={"image": [slow]})
    list(loader)
    batches = iter(loader)
    next(batches)
    open("fb-stuck", "w")
    print("ready", flush=True)
    list(batches)
"""


def wait_until_gone(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return [process for process in processes if is_alive(process)]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_an_interrupted_program(data, tmp_path, how):
    script = start_script(tmp_path, ENDLESS, data.small.path)
    try:
        assert script.stdout.readline() == "ready\n", script.stderr.read()
        family = psutil.Process(script.pid).children(recursive=True)
        mapped = [
            row.path
            for member in (psutil.Process(script.pid), *family)
            for row in member.memory_maps()
        ]

        os.killpg(script.pid, how)
        _, errors = script.communicate(timeout=30)
    finally:
        script.kill()

    assert len(family) > 1
    assert wait_until_gone(family) == []
    assert script.returncode == -how
    assert errors.count("Traceback") == (how == signal.SIGINT)
    assert [path for path in mapped if path.startswith("/dev/shm") and os.path.exists(path)] == []


UNGUARDED = """
    import hashlib, os, random, sys
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[2])])
    import torch
    torch.set_num_threads(3)
    from ffcv_bridge import Loader
    import albumentations as A, numpy as np, torchvision.transforms as T
    from ffcv.transforms import Cutout

    print("started")

    class Turn:
        def __call__(self, image):
            return image.rotate(random.uniform(0, LIMIT))

    LIMIT = 40
    steps = [T.RandomResizedCrop(16), Turn(), lambda image: image, A.GaussNoise(), Cutout(3)]
    loader = Loader(sys.argv[1], int(sys.argv[2]) * 10, seed=4, pipelines={"image": steps})
    assert not any("main process" in (step.reason or "") for step in loader.explain().steps)
    assert loader.num_workers == len(os.sched_getaffinity(0))
    print(hashlib.sha256(np.concatenate([images for images, _ in loader])).hexdigest())
    assert torch.get_num_threads() == 3
    unfinished = iter(loader)
"""


def test_a_script_without_a_main_guard_gives_the_same_bytes_on_any_cores(data, tmp_path):
    scripts = [
        start_script(tmp_path, UNGUARDED, data.small.path, cores, PYTHONHASHSEED=str(cores))
        for cores in (1, 2)
    ]

    one, two = map(finish_script, scripts)

    assert one == two
    assert one.count("started") == 1


BUSY_AT_EXIT = """
    import sys, threading, torch
    from ffcv.transforms import ToTensor
    from ffcv_bridge import Loader

    is_busy = threading.Event()

    class Endless(torch.nn.Module):
        def forward(self, labels):
            while threading.current_thread() is not threading.main_thread():
                is_busy.set()
                torch.ones(300, 300).exp()
            return labels

    loader = Loader(sys.argv[1], 4, pipelines={"image": None, "label": [ToTensor(), Endless()]})
    batches = iter(loader)
    assert is_busy.wait(100)
    if sys.argv[2] == "close":
        loader.close()
"""


@pytest.mark.parametrize("ending", ["close", "exit"])
def test_a_program_exits_cleanly_while_a_step_is_inside_torch(data, tmp_path, ending):
    assert finish_script(start_script(tmp_path, BUSY_AT_EXIT, data.small.path, ending)) == ""


def test_importing_the_package_imports_nothing_heavy(tmp_path):
    source = """
        import sys, ffcv_bridge, ffcv_bridge.cli
        assert not {"torch", "numba", "ffcv"} & set(sys.modules)
        import ffcv_bridge.loading.workers.fork_server
        print(sorted({"numba", "ffcv", "torchvision", "albumentations", "timm"} & set(sys.modules)))
    """

    assert finish_script(start_script(tmp_path, source)) == "[]\n"
