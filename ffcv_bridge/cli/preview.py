"""`ffcv-bridge preview`: draws original samples next to a pipeline's results for them."""

import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from ffcv_bridge.cli.diagnostics.picture import check_picture, save_sheet
from ffcv_bridge.cli.diagnostics.scene import Outputs, Scene
from ffcv_bridge.cli.inspection import read_class_names
from ffcv_bridge.loader import Loader
from ffcv_bridge.utils.errors import TransformError
from ffcv_bridge.utils.trees import list_leaves


def run_preview(
    path: Path, pipelines: Mapping[str, object], picture: Path, rows: int, draws: int, seed: int
) -> None:
    check_picture(picture)
    scene = Scene(path, pipelines, read_class_names(path))
    indices = np.sort(np.random.default_rng(seed).permutation(scene.sample_count)[:rows])

    def load(pipelines: Mapping[str, object], batch_size: int, epochs: int) -> list[list[Outputs]]:
        with Loader(path, batch_size, indices=indices, seed=seed, pipelines=pipelines) as loader:
            return [list(_list_samples(loader)) for _ in range(epochs)]

    try:
        epochs = load(pipelines, len(indices), draws)
    except TransformError as error:  # Sizes may vary. Any other failure recurs in the retry.
        epochs = load(pipelines, 1, draws)
        text = f"Each sample was loaded alone, as batches fail. {error.cli_message}"
        warnings.warn(text, stacklevel=1)
    # These pipelines are our own. The loads above have reported whatever concerns the user.
    with warnings.catch_warnings(action="ignore"):
        (originals,) = load(scene.list_original_pipelines(), 1, 1)
    sheet = [
        [tile for n, sample in enumerate(samples) for tile in scene.make_tiles(sample, n > 0)]
        for samples in zip(originals, *epochs, strict=True)
    ]
    titles = ["original"] * len(scene.images)
    views = (len(sheet[0]) - len(titles)) // draws
    titles += [f"draw {number + 1}" for number in range(draws) for _ in range(views)]
    save_sheet(picture, titles, {index: scene.name_label(index) for index in indices}, sheet)


def _list_samples(loader: Loader) -> Iterator[Outputs]:
    for batch in loader:
        fields = [[value] if isinstance(value, list) else list_leaves(value) for value in batch]
        for row in range(loader.batch_size):
            views = ([view[row] for view in field] for field in fields)
            yield dict(zip(loader.pipeline_specs, views, strict=True))
