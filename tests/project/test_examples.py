"""The examples run, and their models learn."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support.loading import run_on_two_ranks

from ffcv_bridge.cli import main

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
ON_TWO_RANKS = ["many_processes.py", "with_accelerate.py", "with_lightning.py"]
FROM_FILES = sorted(path.name for path in EXAMPLES.glob("from_*.py"))
OTHERS = {"toy.py", "toy_files.py", "mixed_pipeline.py", *ON_TWO_RANKS, *FROM_FILES}
ALONE = sorted({path.name for path in EXAMPLES.glob("*.py")} - OTHERS)


def run(name, folder):
    command = sys.executable, EXAMPLES / name
    return subprocess.check_output(command, cwd=folder, text=True, timeout=220)


def assert_learns(output, ranks, batches="16"):
    """There are 512 samples and 32 per step, so 16 batches mean that they were sharded once."""
    reports = sorted(re.findall(r"epoch (\d): (\d+) batches, loss ([\d.]+)", output))
    assert [each[:2] for each in reports] == [(n, batches) for n in "012" for _ in range(ranks)]
    assert float(reports[-1][2]) < 0.97 * float(reports[0][2])


@pytest.mark.parametrize("name", ALONE)
def test_an_example_learns(toy, name, monkeypatch, capsys):
    monkeypatch.chdir(toy)
    monkeypatch.syspath_prepend(EXAMPLES)

    runpy.run_path(str(EXAMPLES / name), run_name="__main__")["loader"].close()

    assert_learns(capsys.readouterr().out, ranks=1)


@pytest.fixture(scope="module")
def toy_files(tmp_path_factory):
    run("toy_files.py", folder := tmp_path_factory.mktemp("toy_files"))
    return folder


@pytest.mark.parametrize("name", FROM_FILES)
def test_an_example_learns_from_files(toy_files, name, monkeypatch, capsys):
    monkeypatch.chdir(toy_files)
    monkeypatch.syspath_prepend(EXAMPLES)

    assert main(re.search(r"(?m)^ffcv-bridge (.*)", (EXAMPLES / name).read_text())[1].split()) == 0
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    assert_learns(capsys.readouterr().out, ranks=1, batches="4" if "rcnn" in name else "16")


@pytest.mark.parametrize("name", ON_TWO_RANKS)
def test_an_example_learns_on_two_ranks(toy, name):
    output = run_on_two_ranks(EXAMPLES / name, folder=toy)

    assert_learns(output, ranks=2)
    if name == "with_accelerate.py":
        reports = re.findall(r"of (\d+) right, rate ([\d.]+)", output)
        assert reports == [("63", "0.0133"), ("63", "0.0067"), ("63", "0.0000")]


def test_the_mixed_pipeline_runs(tmp_path):
    assert run("mixed_pipeline.py", tmp_path).count("(16, 3, 128, 128) torch.float32") == 3
