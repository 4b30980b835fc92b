"""The demo, run as a user would."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from ffcv_bridge.cli import app

COMMAND = Path(sys.executable).with_name("ffcv-bridge")


def run(*command, folder):
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=220)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_demo_runs_on_a_folder_of_photos(data, tmp_path):
    (tmp_path / "my photos" / "cats").mkdir(parents=True)
    (tmp_path / "my photos" / "notes.txt").write_text("not an image")
    for number, mode in enumerate(["RGB", "L", "RGBA"]):
        photo = Image.fromarray(data.small.images[number]).convert(mode)
        photo.save(tmp_path / "my photos" / "cats" / f"{number}.png")

    output = run(COMMAND, "demo", "my photos", "--seconds", "0", folder=tmp_path)

    for expected in ("Writing 3 photos", "compiled", "python", "ffcv", "DataLoader"):
        assert expected in output
    picture = np.array(Image.open(tmp_path / "demo.png"))
    assert picture.shape == (4 * 226 + 2, 8 * 226 + 2, 3)
    assert picture.std() > 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["."], "There is no image in"), (["--picture", "nowhere/demo.png"], "Cannot save to")],
)
def test_a_mistake_in_the_demo_gets_one_line(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)

    result = CliRunner().invoke(app, ["demo", *arguments])

    assert result.exit_code == 1
    assert result.output.startswith(f"Error: {message}")
    assert result.output.count("\n") == 1
