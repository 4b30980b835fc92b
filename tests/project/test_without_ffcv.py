"""Where neither FFCV nor OpenCV can be imported, files, pixels and orders are the same."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROUTES = Path(__file__).parents[1] / "support/routes.py"


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """An environment that hides both libraries from a process, and from all that it starts."""
    folder = tmp_path_factory.mktemp("bare")
    (folder / "sitecustomize.py").write_text("import sys\nsys.modules.update(ffcv=None, cv2=None)")
    paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def run_python(folder, environment, *arguments):
    folder.mkdir(exist_ok=True)
    command = sys.executable, "-P", *arguments
    return subprocess.check_output(command, cwd=folder, env=environment, text=True, timeout=200)


def test_every_route_gives_the_same_results(bare, tmp_path):
    without = json.loads(run_python(tmp_path / "without", bare, ROUTES))
    expected = json.loads(run_python(tmp_path / "with", os.environ, ROUTES))

    assert expected.pop("FFCV")
    assert not without.pop("FFCV")
    assert {"records.beton", "folder.beton.index", "preview.png"} < without.keys()
    assert without == expected


def test_the_doctor_finds_no_fault(bare, tmp_path):
    output = run_python(tmp_path, bare, "-m", "ffcv_bridge", "doctor")

    assert "FFCV: not installed" in output
    assert "Faults: 0" in output


def test_the_demo_runs(bare, tmp_path):
    hidden = "albumentations", "skimage"  # The first needs OpenCV.
    code = f"import sys; sys.modules.update(dict.fromkeys({hidden})); import ffcv_bridge.__main__"

    assert "DataLoader" in run_python(tmp_path, bare, "-c", code, "demo", "--seconds", "0")
