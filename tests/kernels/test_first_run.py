"""Kernels are compiled once for a machine, on all its cores, and the user is told."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.loading import finish_script, start_script

import ffcv_bridge
from ffcv_bridge.compiler.kernels.vm import compile_pool

pytestmark = pytest.mark.slow

# Prints the name of each function that the script's own processes compile.
WATCHED = """
    import os, sys, time
    import numpy as np
    from ffcv_bridge.compiler.kernels.geometry import crops
    from ffcv_bridge.compiler.kernels.vm import compile_pool, control, functions, progress
    from ffcv_bridge.compiler.kernels.vm.frame import FRAME
    from ffcv_bridge.compiler.kernels.vm.machine import Program

    def run_numba(function, *arguments, original=functions.run_numba):
        os.write(1, f"{function.__name__}\\n".encode())
        before_compiling()
        return original(function, *arguments)

    def before_compiling():
        pass

    def run_program():
        frames = np.zeros(1, FRAME)
        frames["values"] = 7
        jump = control.jump_by_value(if_true=0, if_false=0)
        Program([crops.scale(), crops.flip(vertical=False), jump]).run(frames)
        os.write(1, f"{frames['x']['size'][0]}\\n".encode())

    functions.run_numba = run_numba
    compile_pool.count_cores = lambda: 1
"""
PROGRAM = f"{WATCHED}\n    run_program()"
ALL = ["_execute", "flip", "jump_by_value", "scale"]


@pytest.fixture
def install(tmp_path):
    """A copy of the package with no cache, which scripts in `tmp_path` import."""
    source, copy = Path(ffcv_bridge.__file__).parent, tmp_path / "ffcv_bridge"
    shutil.copytree(source, copy, ignore=shutil.ignore_patterns("__pycache__"))
    return copy


def start(folder, source, *arguments):
    return start_script(folder, source, *arguments, NUMBA_CACHE_DIR=str(folder / "cache"))


def run(folder, source=PROGRAM):
    return sorted(finish_script(start(folder, source)).split())


def test_daemonic_workers_of_several_ranks_compile_once_and_say_so_once(tmp_path):
    source = f"""{WATCHED}
    import multiprocessing
    forking = multiprocessing.get_context("fork")
    compile_pool.count_cores = lambda: 2
    compile_pool._SERVE = ""  # The pool starts and ends, so the workers compile everything.
    workers = [forking.Process(target=run_program, daemon=True) for _ in range(3)]
    [worker.start() for worker in workers]
    [worker.join() for worker in workers]
    """
    ranks = [start(tmp_path, source) for _ in range(2)]

    outputs, errors = map(
        "".join, zip(*[rank.communicate(timeout=200) for rank in ranks], strict=True)
    )

    assert sorted(outputs.split()) == ["7"] * 6 + ALL
    assert errors.count(f"compiling kernels. Later runs will load them from {tmp_path}") == 1
    assert start(tmp_path, source).communicate(timeout=200) == ("7\n" * 3, "")


def test_progress_is_reported(tmp_path):
    source = f"{WATCHED}\n    progress._SECONDS_BETWEEN_LINES = 0\n    run_program()"

    _, errors = start(tmp_path, source).communicate(timeout=200)

    assert re.findall(r"(\d) of 4 kernels are compiled", errors) == ["1", "2", "3"]
    assert "compiling took" in errors.splitlines()[-1]


def test_a_file_with_a_wrong_date_does_not_make_every_update_speak(tmp_path):
    source = f"""{WATCHED}
    import pathlib
    pathlib.Path.touch = lambda path: (path.write_text(""), os.utime(path, (0, 0)))
    progress._SECONDS_BETWEEN_LINES = 50
    run_program()
    """

    _, errors = start(tmp_path, source).communicate(timeout=200)

    assert errors.count("ffcv_bridge: ") == 1


def test_a_pool_compiles_a_loaders_later_kernels_and_ends_with_the_plan(tmp_path, data):
    source = f"""{WATCHED}
    import psutil, torchvision.transforms as T
    from ffcv_bridge import Loader
    from ffcv_bridge.compiler.kernels.vm import cache

    def before_compiling():  # The crop's check comes first, and only the flip needs `jump_by_pick`.
        folder = cache.find_cache_folder()
        is_crop = any("cut_random_window" in file.path for file in psutil.Process().open_files())
        while is_crop and not any(folder.glob("jump_by_pick-" + "?" * 16)):
            time.sleep(0.1)

    compile_pool.count_cores = lambda: 2
    steps = [T.RandomResizedCrop(8), T.RandomHorizontalFlip()]
    loader = Loader({data.small.path!r}, 4, pipelines={{"image": steps}})
    assert not psutil.Process().children()
    print(next(iter(loader))[0].shape[1])
    """

    compiled_here = run(tmp_path, source)

    assert {"8", "cut_random_window"} <= set(compiled_here)
    assert "jump_by_pick" not in compiled_here


def test_the_pool_gets_the_same_digests_without_torch():
    source = """
from ffcv_bridge.compiler.kernels.vm import digests, jit
import importlib, pkgutil, ffcv_bridge.compiler.kernels as package
for found in pkgutil.walk_packages(package.__path__, "ffcv_bridge.compiler.kernels."):
    for value in vars(importlib.import_module(found.name)).values():
        if type(value) is jit.Kernel:
            print(value.function.__name__, digests.digest_inputs(value.function))
"""

    plain, in_pool = (
        subprocess.check_output([sys.executable, "-c", start + source, *sys.path], text=True)
        for start in ("", compile_pool.BOOTSTRAP)
    )

    assert "store_normalized" in plain
    assert in_pool == plain


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_nobody_waits_for_ever_for_a_process_that_was_compiling(tmp_path, fate):
    source = f"""{WATCHED}
    if sys.argv[1] == "stuck":
        before_compiling = lambda: time.sleep(600)
    functions._MAX_WAIT_SECONDS = float(sys.argv[2])
    run_program()
    """
    with start(tmp_path, source, "stuck", 0) as stuck:
        try:
            assert stuck.stdout.readline() == "_execute\n"
            other = start(tmp_path, source, "free", 1 if fate == signal.SIGSTOP else 600)
            assert sorted(other.stdout.readline().strip() for _ in range(3)) == ALL[1:]
            os.kill(stuck.pid, fate)

            assert finish_script(other).split() == ["_execute", "7"]
        finally:
            stuck.kill()


def test_a_damaged_entry_is_compiled_again(tmp_path):
    run(tmp_path)
    (short,) = tmp_path.glob("cache/*/scale-*")
    (changed,) = tmp_path.glob("cache/*/flip-*")

    short.write_bytes(short.read_bytes()[:100])
    content = changed.read_bytes()
    changed.write_bytes(content[:200] + bytes(512) + content[712:])  # It still unpickles.

    assert run(tmp_path) == ["7", "flip", "scale"]
    assert run(tmp_path) == ["7"]


def test_an_edit_recompiles_only_what_it_changes(install):
    def edit(name, old, new):
        path = install / "compiler/kernels" / name
        assert old in path.read_text()
        path.write_text("\n" + path.read_text().replace(old, new))

    run(install.parent)

    edit(
        "geometry/crops.py",
        "def flip(frame: Frame, settings: KernelSettings) -> None:",
        "def flip(frame: Frame, settings: KernelSettings) -> None:\n    frame.skip = 0",
    )
    assert run(install.parent) == ["7", "flip"]

    edit("vm/viewport.py", "axis.stop = scaled", "axis.stop = scaled + 1")
    assert run(install.parent) == ["8", "_execute", "scale"]


@pytest.mark.parametrize(("home", "recompiled"), [("home", []), ("train.py", ALL)])
def test_a_read_only_install_works(install, home, recompiled):
    (install / "compiler/kernels/__pycache__").touch()  # Unlike permissions, this also blocks root.
    environment = {"XDG_CACHE_HOME": str(install.parent / home), "NUMBA_CACHE_DIR": ""}

    runs = [finish_script(start_script(install.parent, PROGRAM, **environment)) for _ in range(2)]

    assert [sorted(output.split()) for output in runs] == [["7", *ALL], ["7", *recompiled]]


def test_a_user_with_no_home_gets_no_folder_named_tilde(install):
    (install / "compiler/kernels/__pycache__").touch()
    source = """
    import os
    from ffcv_bridge.compiler.kernels.vm.cache import find_cache_folder
    os.chdir(os.path.dirname(__file__))
    os.path.expanduser = lambda path: path  # As it does without HOME and an entry in /etc/passwd.
    print(find_cache_folder())
    """

    script = start_script(install.parent, source, XDG_CACHE_HOME="", NUMBA_CACHE_DIR="")

    assert finish_script(script).split() == ["None"]


def test_a_cache_that_has_become_read_only_is_still_read(tmp_path, install):
    source = f"""{WATCHED}
    import tempfile
    if sys.argv[1:]:  # Permissions would not block root.
        tempfile.TemporaryFile = lambda dir: open(dir, "w")
    run_program()
    """
    run(tmp_path, source)
    next(tmp_path.glob("cache/*/flip-*")).unlink()
    environment = {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "XDG_CACHE_HOME": str(tmp_path)}

    output = finish_script(start_script(tmp_path, source, "read-only", **environment))

    assert output.split() == ["flip", "7"]
