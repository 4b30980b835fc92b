"""`bench` and `preview` for a torch Dataset, or for a `DataLoader` with its own options."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence, Sized
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

from ffcv_bridge.adapters.calling.contents import search
from ffcv_bridge.cli.diagnostics.picture import (
    Statistics,
    Tile,
    check_picture,
    find_statistics,
    save_sheet,
    to_uint8_rgb,
)
from ffcv_bridge.cli.diagnostics.rates import (
    BATCHES_PER_WORKER,
    limit_workers,
    measure_rates,
    print_rates,
)
from ffcv_bridge.compiler.ir.samples import PLAIN_MODES, find_kind
from ffcv_bridge.lazy.datasets import compile_dataset, find_original
from ffcv_bridge.utils.errors import PipelineError, TransformError, describe_exception

_MAX_SEARCHED = 100_000
_MIN_IMAGE_SIDE = 8


def bench_dataset(source: object, batch_size: int, workers: int, seconds: float) -> None:
    workers = limit_workers(workers)
    original = find_original(source.dataset if isinstance(source, DataLoader) else source)
    compiled_dataset = compile_dataset(original)
    make_loader = partial(_make_loader, source, batch_size, workers)
    try:
        plain = _read_start(make_loader(original))
        again = _read_start(make_loader(original))
        compiled = _read_start(make_loader(compiled_dataset))
        print(compiled_dataset.explain(), end="\n\n", flush=True)
        loaders = {"plain": make_loader(original), "compiled": make_loader(compiled_dataset)}
        rates = measure_rates(loaders, workers, seconds)
    except Exception as error:
        raise _blame_dataset(error) from error
    loader = loaders["plain"]
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    print(f"{'Samples' if size else 'Batches'} per second, with {workers} workers:")
    print_rates(rates, size or 1, "plain")
    if _find_difference(plain, again):
        print("The plain Dataset's batches differ under the same seed, so none can be compared.")
    elif difference := _find_difference(plain, compiled):
        print(f"With the same seed, {difference}.")
    else:
        print("The same seed gave the same batches.")


def _make_loader(source: object, batch_size: int, workers: int, dataset: Any) -> DataLoader[object]:
    """A map-style Dataset's epoch is one round, unless the loader has a batch sampler."""
    options: dict[str, Any] = {"batch_size": batch_size}
    if isinstance(source, DataLoader):
        names = "batch_size", "collate_fn", "worker_init_fn"
        options = {name: getattr(source, name) for name in names}
    if isinstance(source, DataLoader) and source.batch_size is None and source.batch_sampler:
        options |= {"batch_size": 1, "batch_sampler": source.batch_sampler}
    elif not isinstance(dataset, IterableDataset):
        samples = BATCHES_PER_WORKER * workers * (options["batch_size"] or 1)
        options["sampler"] = RandomSampler(dataset, num_samples=samples)
    options |= {"persistent_workers": True, "multiprocessing_context": "fork"}
    return DataLoader(dataset, num_workers=workers, **options)


def _seed(seed: int) -> None:
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed)


def _read_start(loader: DataLoader[object]) -> list[object]:
    """Return the values in the first batch of each worker."""
    _seed(0)
    return list(_list_values(list(itertools.islice(loader, loader.num_workers))))


def _list_values(value: object) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _list_values(part)
    elif find_kind(value) or isinstance(value, str | bytes | int | float | np.generic):
        yield value
    else:
        yield from (found.value for found in search(value, _MAX_SEARCHED) if find_kind(found.value))


def _to_array(value: object) -> np.ndarray:
    return np.asarray(value.double() if isinstance(value, torch.Tensor) else value)


def _find_difference(expected: list[object], actual: list[object]) -> str | None:
    if len(expected) != len(actual):
        return "the batches hold other numbers of values"
    largest = 0.0
    for one, other in zip(map(_to_array, expected), map(_to_array, actual), strict=True):
        if one.shape != other.shape:
            return f"a value has the shape {other.shape}, not {one.shape}"
        if one.dtype.kind not in "biuf" and not np.array_equal(one, other):
            return "a value that is no number differs"
        if one.dtype.kind in "biuf" and not np.array_equal(one, other, equal_nan=True):
            gaps = np.nan_to_num(one.astype(float) - other, nan=np.inf)
            largest = max(largest, np.abs(gaps).max())
    rounding = "Some kernels round otherwise than their library, by about 1/255 of the range"
    return f"values differ by up to {largest:.3g}. {rounding}" if largest else None


def _blame_dataset(error: Exception) -> TransformError:
    """An error from a worker has that worker's traceback in its text, and the cause last."""
    lines = str(error).strip().splitlines()
    cause = lines[-1] if "DataLoader worker" in str(error) else describe_exception(error)
    return TransformError(
        f"The Dataset failed: {cause.rstrip('.')}.",
        remedy="If it needs a collate_fn, name its DataLoader instead. "
        "`ffcv-bridge --traceback ...` shows where it failed.",
    )


def preview_dataset(source: object, picture: Path, rows: int, draws: int, seed: int) -> None:
    """Draw the images in some samples of the compiled Dataset. A stream's are read once each."""
    check_picture(picture)
    dataset = compile_dataset(source.dataset if isinstance(source, DataLoader) else source)
    _seed(seed)
    indices: Sequence[int] = range(rows)
    try:
        if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
            samples = [[sample] for sample in itertools.islice(dataset, rows)]
        else:
            indices = sorted(np.random.default_rng(seed).permutation(len(dataset))[:rows].tolist())
            samples = [[dataset[index] for _ in range(draws)] for index in indices]  # type: ignore[index]
    except Exception as error:
        raise _blame_dataset(error) from error
    contents = search(find_original(dataset), _MAX_SEARCHED)
    normalisation = find_statistics(found.value for found in contents)
    sheet = [[list(_make_tiles(sample, normalisation)) for sample in row] for row in samples]
    if not (sheet and sheet[0][0]):
        raise PipelineError("The Dataset's first sample holds no image, array or tensor to show.")
    titles = [f"draw {number}" for number, tiles in enumerate(sheet[0], 1) for _ in tiles]
    rows_of_tiles = [list(itertools.chain(*row)) for row in sheet]
    save_sheet(picture, titles, dict.fromkeys(indices[: len(sheet)], ""), rows_of_tiles)


def _make_tiles(sample: object, normalisation: Statistics | None) -> Iterator[Tile]:
    """Of a stack of images, such as a batch that the Dataset has made, the first is shown."""
    for value in filter(find_kind, _list_values(sample)):
        if find_kind(value) == "pil":
            yield Tile(np.array(value.convert("RGB")))
            continue
        value = value[0] if value.ndim == 4 and len(value) else value
        if value.ndim in (2, 3):
            channels, short_side, _ = sorted((1, *value.shape)[-3:])
            if channels in PLAIN_MODES and short_side >= _MIN_IMAGE_SIDE:
                yield Tile(to_uint8_rgb(value, normalisation if channels > 1 else None))
