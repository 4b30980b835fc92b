"""Short seeded runs of the fuzz targets under the sanitizers. `make fuzz` searches for longer."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SANITIZERS = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"

pytestmark = pytest.mark.slow


def replay(codec, flags, mutations, folder):
    """Build a codec's target, and assert that it passes on its seeds and on mutations of them."""
    target = ROOT / "fuzz" / codec
    decoder = ROOT / "ffcv_bridge/compiler/kernels" / codec
    sources = [path for path in decoder.glob("*.c") if path.name != "module.c"]
    sources += [target / "target.c", ROOT / "fuzz/replay.c"]
    program = folder / "replay"
    # With a fixed address, older sanitizers also start under kernels that randomize more bits.
    options = "-O1", "-no-pie", *SANITIZERS, "-I", decoder, "-o", program
    subprocess.run(["cc", *options, *sources, *flags], check=True)
    subprocess.run([sys.executable, target / "seeds.py", folder], check=True)
    seeds = [*sorted(folder.glob("seed-*")), *target.glob("findings/*")]

    # The leak detector needs ptrace, which many containers forbid.
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    command = [program, str(mutations), *seeds]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)

    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == f"{len(seeds) * (mutations + 1)} runs\n"
    assert seeds


def test_mutated_jpegs_and_tables_keep_the_promise_and_stay_in_bounds(tmp_path):
    libjpeg = subprocess.check_output(["pkg-config", "--cflags", "--libs", "libjpeg"], text=True)

    replay("jpeg", shlex.split(libjpeg), 60, tmp_path)


def test_the_portable_png_code_agrees_with_zlib_on_mutated_input_and_stays_in_bounds(tmp_path):
    replay("png", ["-DPORTABLE", "-lz"], 20, tmp_path)
