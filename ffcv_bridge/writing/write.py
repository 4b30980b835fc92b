"""`write`: converts an image folder or a Dataset to a .beton file."""

import json
import math
import numbers
import os
import warnings
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any, Literal

from tqdm.auto import tqdm

from ffcv_bridge.arguments import check_integer, check_on_error
from ffcv_bridge.cores import count_cores
from ffcv_bridge.dataset.index_format import find_index_file
from ffcv_bridge.errors import DataError, describe_exception
from ffcv_bridge.writing.ahead import map_ahead
from ffcv_bridge.writing.beton import Beton
from ffcv_bridge.writing.encoding import DARK_LIMIT, Encoded, Encoder
from ffcv_bridge.writing.indexing import IndexWriter
from ffcv_bridge.writing.sources import Sample, Source, open_source
from ffcv_bridge.writing.staging import Staged, open_spool

_Result = tuple[Sample, Future[Encoded]]


@dataclass(frozen=True)
class Written:
    """The summary that `write` returns."""

    samples: int
    classes: list[str] | None
    kept: int  # JPEGs that are stored byte for byte.
    skipped: int
    cleaned: int = 0  # JPEGs that had stray bytes or no end marker, but intact pixels.


def find_classes_file(path: Path) -> Path:
    return path.with_suffix(".classes.json")


def write(
    source: Any,
    path: str | os.PathLike[str],
    *,
    max_side: int | None = None,
    quality: int | None = None,
    raw: bool = False,
    apply_exif: bool = True,
    on_error: Literal["raise", "skip"] = "raise",
    num_workers: int = -1,
    progress: bool = False,
) -> Written:
    """Write a dataset with the fields `image` and `label`, with its index and class names.

    The file appears only once it is complete. Until then, an existing file is left untouched.

    Args:
        source: A folder with a subfolder for each class, or a Dataset of `(image, label)`. An image
            is a PIL image, an HWC array or a CHW tensor; floats must be within 0..1.
        path: The .beton file. Beside NAME.beton go NAME.beton.index and NAME.classes.json.
        max_side: Larger images are shrunk to this longest side.
        quality: JPEG quality, 1 to 100. JPEGs of higher quality are recompressed. By default JPEGs
            keep their quality, and other images get 90.
        raw: Store uncompressed pixels instead of JPEGs.
        apply_exif: Rotate and flip images according to their EXIF orientation.
        on_error: For an unreadable image, `"raise"` a `DataError`, or `"skip"` it with a warning.
        num_workers: The number of threads. By default, one for each core.
        progress: Show a progress bar.
    """
    path, skips = Path(path), check_on_error(on_error) == "skip"
    if max_side is not None:
        check_integer("max_side", max_side, minimum=1)
    if quality is not None and (raw or not 1 <= check_integer("quality", quality) <= 100):
        raise ValueError("quality must be from 1 to 100, and is not for raw pixels. Leave it out.")
    workers = max(check_integer("num_workers", num_workers), 0) or count_cores()
    _check_destination(path)
    opened = open_source(source)
    if opened.loose:
        message = f"{opened.loose} images in {source} are in no class folder, and are left out."
        warnings.warn(message, stacklevel=2)
    if opened.special_files:
        message = (
            "Names that are not regular files (pipes, sockets, devices or broken links) are left "
            f"out: {len(opened.special_files):,}, such as {min(opened.special_files)}."
        )
        warnings.warn(message, stacklevel=2)
    encoder, index_path = Encoder(max_side, quality, raw, apply_exif), find_index_file(path)
    with (
        closing(_encode_ahead(opened, encoder, workers)) as results,
        tqdm(results, total=opened.count, unit=" images", disable=not progress) as bar,
        Staged(path) as data,
        open_spool(path) as spool,
        Staged(index_path) as index,
        open_spool(path) as index_spool,
    ):
        entries = IndexWriter(index.file, index_spool)
        samples = _warn_of_dark_images(_drop_unreadable(bar, skips))
        count, kept, cleaned = _store(samples, opened.count, data.file, spool, entries)
        data.sync()
        index.sync()
        _save_classes(opened.classes, find_classes_file(path))
        index_path.unlink(missing_ok=True)  # The new dataset must never meet the old index.
        data.publish()
        index.publish()
    return Written(count, opened.classes, kept, opened.count - count, cleaned)


def _check_destination(path: Path) -> None:
    if not path.parent.is_dir():
        raise ValueError(f"There is no folder {path.parent} to write to. Make it first.")
    if path.is_dir() or path.suffix not in (".beton", ".ffcv"):  # A typo must not overwrite data.
        raise ValueError(f"{path} is not a dataset file name. Use a name that ends in .beton.")


def _encode_ahead(source: Source, encoder: Encoder, workers: int) -> Generator[_Result, None, None]:
    """Encode on a thread pool. Only this thread reads the Dataset, which may share a file."""

    def encode(sample: Sample) -> Encoded:
        if isinstance(sample.image, Exception):
            raise sample.image
        return encoder(sample.image)

    return map_ahead(encode, islice(source.samples, source.count), workers)


def _drop_unreadable(results: Iterable[_Result], skips: bool) -> Iterator[tuple[Sample, Encoded]]:
    for sample, future in results:
        if (error := future.exception()) is None:
            yield sample, future.result()
            continue
        problem = f"{sample.name} cannot be read: {describe_exception(error)}."
        if isinstance(error, MemoryError):  # The image may be valid, so it is never skipped.
            raise DataError(problem, remedy="Free some memory, or use fewer workers.") from error
        if not skips:
            raise DataError(
                problem,
                remedy='Fix it, or pass on_error="skip" to leave it out.',
                cli_remedy="Fix it, or pass --skip-unreadable to leave it out.",
            ) from error
        warnings.warn(f"{problem} It is left out.", stacklevel=5)


def _warn_of_dark_images(
    samples: Iterable[tuple[Sample, Encoded]],
) -> Iterator[tuple[Sample, Encoded]]:
    """Warn as soon as the first dark image is seen, so that a long run can be stopped early."""
    has_warned = False
    for sample, encoded in samples:
        if encoded.is_dark and not has_warned:
            has_warned = True
            warnings.warn(
                f"{sample.name} has 16-bit values that all lie below {DARK_LIMIT:,}, so it is "
                "nearly black when scaled to 8 bits. Other such images are not reported. To keep "
                "all bits, store the files in a BytesField with FFCV's DatasetWriter, and read "
                "them with Decode().",
                stacklevel=4,
            )
        yield sample, encoded


def _store(
    samples: Iterable[tuple[Sample, Encoded]],
    capacity: int,
    file: IO[bytes],
    spool: IO[bytes],
    entries: IndexWriter,
) -> tuple[int, int, int]:
    """Return the numbers of samples stored, kept byte for byte, and cleaned of stray bytes."""
    beton, has_floats, kept, cleaned = None, None, 0, 0
    for sample, encoded in samples:
        label = _read_label(sample, has_floats)
        if beton is None:
            has_floats = isinstance(label, float)
            beton = Beton(file, spool, capacity, has_floats)
        beton.add(encoded, label)
        entries.add(encoded.entry)
        kept += encoded.is_kept
        cleaned += encoded.is_cleaned
    if beton is None:
        raise DataError("There is no readable image to write.", remedy="Check the source.")
    beton.finish()
    entries.finish(file.fileno(), beton.record_size)
    return beton.count, kept, cleaned


def _save_classes(classes: list[str] | None, path: Path) -> None:
    if classes is None:  # Remove an older dataset's class names, or they would pass for this one's.
        path.unlink(missing_ok=True)
        return
    with Staged(path) as staged:
        text = json.dumps(classes, ensure_ascii=False, indent=0)
        staged.file.write(f"{text}\n".encode(errors="backslashreplace"))
        staged.sync()
        staged.publish()


def _read_label(sample: Sample, has_floats: bool | None) -> float:
    """Return the sample's label as a number. The first label decides the field's type."""
    label = sample.label
    label = label.item() if hasattr(label, "item") and math.prod(label.shape) == 1 else label
    if isinstance(label, numbers.Integral) and -(1 << 63) <= int(label) < 1 << 63:
        return int(label)
    if isinstance(label, float) and has_floats is not False:
        return label
    raise ValueError(
        f"{sample.name} has the label {sample.label!r:.60}. Labels must be all integers or all "
        "floats. Use FFCV's DatasetWriter for others."
    )
