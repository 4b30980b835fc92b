"""Errors carry their problem and their remedy as separate attributes."""

import pickle
from pathlib import Path

import pytest
from support.datasets import encode

from ffcv_bridge import (
    DataError,
    Decode,
    Joint,
    Loader,
    PipelineError,
    TransformError,
    Views,
    write,
)
from ffcv_bridge.cli import main


@pytest.fixture
def damaged_sample(data, tmp_path):
    content = bytearray(Path(data.small_jpeg.path).read_bytes())
    start = content.index(encode(data.small.images[77]))
    content[start : start + 20] = bytes(20)
    (path := tmp_path / "bad.beton").write_bytes(content)
    with pytest.raises(DataError) as caught, Loader(path, 10, 1) as loader:
        list(loader)
    return caught.value


@pytest.fixture
def folder(tmp_path):
    """An image folder whose only file is empty."""
    (tmp_path / "photos/cats").mkdir(parents=True)
    (tmp_path / "photos/cats/bad.jpg").touch()
    return tmp_path / "photos"


@pytest.fixture
def unreadable_image(folder, tmp_path):
    with pytest.raises(DataError) as caught:
        write(folder, tmp_path / "out.beton")
    return caught.value


@pytest.fixture(params=["damaged_sample", "unreadable_image"])
def error(request):
    return request.getfixturevalue(request.param)


def test_a_damaged_sample_has_a_problem_and_remedies(damaged_sample):
    assert damaged_sample.problem.startswith("Sample 77 of")
    assert 'on_error="skip"' in damaged_sample.remedy
    assert "inspect --verify" in damaged_sample.cli_remedy
    assert "on_error" not in damaged_sample.problem + damaged_sample.cli_remedy


def test_an_unreadable_image_has_a_problem_and_remedies(unreadable_image):
    assert unreadable_image.problem.endswith("bad.jpg cannot be read: ValueError: it is empty.")
    assert 'on_error="skip"' in unreadable_image.remedy
    assert "--skip-unreadable" in unreadable_image.cli_remedy
    assert "on_error" not in unreadable_image.cli_remedy


def test_the_message_is_the_problem_followed_by_the_remedy(error):
    assert str(error) == f"{error.problem} {error.remedy}"


def test_errors_survive_pickling(error):
    copy = pickle.loads(pickle.dumps(error))

    assert (type(copy), str(copy)) == (type(error), str(error))
    assert copy.problem == error.problem
    assert (copy.remedy, copy.cli_remedy) == (error.remedy, error.cli_remedy)


@pytest.mark.parametrize("make", [lambda: Decode("rgb"), lambda: Joint([]), Views])
def test_the_cli_remedy_defaults_to_the_remedy(make):
    with pytest.raises(PipelineError) as caught:
        make()

    assert caught.value.cli_remedy == caught.value.remedy != ""


@pytest.mark.parametrize("cls", [DataError, PipelineError, TransformError])
def test_an_error_can_be_made_from_text_alone(cls):
    error = cls("text")

    assert (str(error), error.args) == ("text", ("text",))
    assert (error.problem, error.remedy, error.cli_remedy) == ("text", "", "")
    assert str(cls()) == ""


def test_the_command_prints_the_problem_and_the_cli_remedy(unreadable_image, folder, capsys):
    assert main(["write", str(folder), str(folder / "out.beton")]) == 1

    expected = f"Error: {unreadable_image.problem} {unreadable_image.cli_remedy}\n"
    assert capsys.readouterr().err == expected


@pytest.mark.parametrize("command", ["wirte", "xyzzy", "write"])
def test_a_usage_error_has_no_doubled_punctuation(command, capsys):
    assert main([command]) == 2

    problem, hint, _ = capsys.readouterr().err.partition(" See `ffcv-bridge --help`.")
    assert hint
    assert problem.endswith((".", "?"))
    assert not problem.endswith(("..", "?."))
