"""Runs `ffcv-bridge write` in a folder with three photos and their masks."""

from pathlib import Path

import pytest
from PIL import Image
from source_files import JPEGS, NAMES, OUT

from ffcv_bridge.cli import main


@pytest.fixture
def write(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for folder in ("photos/sub", "masks/sub"):
        Path(folder).mkdir(parents=True)
    for number, name in enumerate(NAMES):
        Path("photos", name).write_bytes(JPEGS[number])
        Image.new("L", (8 + number, 8), number).save(Path("masks", name).with_suffix(".png"))

    def write(arguments, fails=False):
        """Return the warnings, or the one line of the error."""
        assert main(["write", *arguments.split(), str(OUT)]) == fails
        errors = capsys.readouterr().err
        assert not fails or (len(errors.splitlines()) == 1 and not OUT.exists())
        return errors

    return write
