"""A short seeded run of the fuzz target under the sanitizers. `make fuzz` searches for longer."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "ffcv_bridge/compiler/kernels/jpeg"
SANITIZERS = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
MUTATIONS = 60


@pytest.mark.slow
def test_mutated_jpegs_and_tables_keep_the_promise_and_stay_in_bounds(tmp_path):
    libjpeg = subprocess.check_output(["pkg-config", "--cflags", "--libs", "libjpeg"], text=True)
    sources = [path for path in SOURCES.glob("*.c") if path.name != "module.c"]
    sources += ROOT.glob("fuzz/*.c")
    program = tmp_path / "replay"
    # With a fixed address, older sanitizers also start under kernels that randomize more bits.
    options = "-O1", "-no-pie", *SANITIZERS, "-I", SOURCES, "-o", program
    subprocess.run(["cc", *options, *sources, *shlex.split(libjpeg)], check=True)
    subprocess.run([sys.executable, ROOT / "fuzz/seeds.py", tmp_path], check=True)
    seeds = [*sorted(tmp_path.glob("seed-*")), *ROOT.glob("fuzz/findings/*")]

    # The leak detector needs ptrace, which many containers forbid.
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    command = [program, str(MUTATIONS), *seeds]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)

    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == f"{len(seeds) * (MUTATIONS + 1)} runs\n"
    assert seeds
