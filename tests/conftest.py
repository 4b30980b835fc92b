import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

import pytest
from support import datasets, guard_pages, scenes

from ffcv_bridge.beton.writing.indexing import write_index


def pytest_addoption(parser):
    parser.addoption("--guard-pages", action="store_true", help=guard_pages.__doc__)


def pytest_configure(config):
    # Tests give local classes to workers, which Python 3.14's default method would have to pickle.
    multiprocessing.set_start_method("fork", force=True)
    if config.getoption("--guard-pages"):
        guard_pages.install()


def pytest_collection_modifyitems(config, items):
    if config.getoption("--guard-pages"):
        items[:] = [item for item in items if item.path.name.startswith(guard_pages.TESTS)]


@pytest.fixture(scope="session", autouse=True)
def data(tmp_path_factory):
    """All datasets. They are written before anything else runs, because FFCV's writer forks."""
    data = datasets.write_all(folder := tmp_path_factory.mktemp("data"))
    data.scenes, data.files = (
        scenes.write_scenes(folder / "scenes.beton"),
        scenes.write_files(folder),
    )
    for dataset in (data.photos, data.mixed):  # Most tests then use the decoder that seeks.
        write_index(Path(dataset.path))
    return data


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """The folder of the examples' datasets."""
    script, folder = Path(__file__).parents[1] / "examples/toy.py", tmp_path_factory.mktemp("toy")
    subprocess.run([sys.executable, script], cwd=folder, check=True, capture_output=True)
    return folder
