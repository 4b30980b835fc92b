"""Counts what is stored and left out, and says early what may surprise the dataset's owner."""

import warnings
from collections.abc import Iterable, Iterator, Mapping

from tqdm import tqdm

from ffcv_bridge.beton.writing.columns import Cell
from ffcv_bridge.beton.writing.records import RecordError, Sample, SkippableError, Unreadable
from ffcv_bridge.utils.errors import KEEPING_CLASS_IDS, DataError, describe_exception

_NOTABLE_BYTES = 100_000_000
_SAMPLES_TO_ESTIMATE = 16


class Reviewer:
    """Reports each concern once, and at once, so that a long run can be stopped early."""

    def __init__(self, expected: int | None, is_raw_wanted: bool, skips: bool) -> None:
        self.counts = dict.fromkeys(("samples", "kept", "skipped", "cleaned", "uncompressed"), 0)
        self._expected = expected
        self._is_size_known = is_raw_wanted
        self._skips = skips
        self._bytes = 0
        self._raw_bytes = 0
        self._modes: dict[str, str | None] = {}  # Of each field's first image, until one differs.

    def drop_unreadable(self, samples: Iterable[Sample | Unreadable]) -> Iterator[Sample]:
        for sample in samples:
            if isinstance(sample, Sample):
                yield sample
            else:
                self.reject(sample.name, sample.error)

    def reject(self, sample: str, error: BaseException) -> None:
        """Raise for a sample that failed, unless it may be left out."""
        if isinstance(error, RecordError):
            if not (self._skips and isinstance(error, SkippableError)):
                raise error
            problem = error.problem
        else:
            problem = f"{sample} cannot be read: {describe_exception(error)}."
            problem = " ".join([problem, *getattr(error, "__notes__", ())])
        if isinstance(error, MemoryError):  # The image may be valid, so it is never skipped.
            raise DataError(problem, remedy="Free some memory, or use fewer workers.") from error
        if not self._skips:
            raise DataError(
                problem,
                remedy='Fix it, or pass on_error="skip" to leave it out.',
                cli_remedy="Fix it, or pass --skip-unreadable to leave it out.",
            ) from error
        self.counts["skipped"] += 1
        warnings.warn(f"{problem} It is left out.", stacklevel=1)

    def accept(self, sample: Sample, cells: Mapping[str, Cell]) -> None:
        self.counts["samples"] += 1
        for name, cell in cells.items():
            self._bytes += len(cell.content)
            if image := cell.image:
                self._compare_mode(sample, name, image.mode)
                self.counts["kept"] += image.is_kept
                self.counts["cleaned"] += image.is_cleaned
                self.counts["uncompressed"] += image.is_raw
                self._raw_bytes += len(cell.content) if image.is_raw else 0
        if self._raw_bytes and not self._is_size_known:
            self._estimate_size()

    def _compare_mode(self, sample: Sample, name: str, mode: str) -> None:
        if (first := self._modes.setdefault(name, mode)) not in (mode, None):
            self._modes[name] = None
            warnings.warn(
                f"{sample.name} has a {name} of mode {mode}, but the first has mode {first}, so "
                "they may not fit in one batch. Save them in one mode, or read photos with "
                f'Decode("RGB"). {KEEPING_CLASS_IDS} Other such samples are not reported.',
                stacklevel=1,
            )

    def _estimate_size(self) -> None:
        samples = self.counts["samples"]
        count = self._expected or max(samples, 10_000)
        scale = count / samples
        is_sampled = samples >= _SAMPLES_TO_ESTIMATE or self._raw_bytes > _NOTABLE_BYTES
        is_largely_raw = 4 * self._raw_bytes > self._bytes
        if is_sampled and is_largely_raw and self._raw_bytes * scale > _NOTABLE_BYTES:
            self._is_size_known = True
            size = tqdm.format_sizeof(self._bytes * scale, "B")
            warnings.warn(
                f"Expect about {size} for {count:,} samples, as images are stored uncompressed "
                "where JPEG would change them. For a smaller file, ask for JPEG with quality=90 "
                "or --quality 90.",
                stacklevel=1,
            )
