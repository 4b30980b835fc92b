import os

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

import pytest
from support import datasets, scenes

from ffcv_bridge.runtime.nursery import Nursery


@pytest.fixture(scope="session", autouse=True)
def data(tmp_path_factory):
    """All datasets. They are written first of all, as FFCV's writer forks."""
    data = datasets.write_all(folder := tmp_path_factory.mktemp("data"))
    data.scenes, data.files = (
        scenes.write_scenes(folder / "scenes.beton"),
        scenes.write_files(folder),
    )
    return data


@pytest.fixture(scope="session", autouse=True)
def _nursery(data):
    """Keeps the nursery alive between tests, which saves importing torch for each."""
    nursery = Nursery.acquire()
    yield
    nursery.release(None)
