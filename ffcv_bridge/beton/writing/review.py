"""Counts what is stored, and says early what may surprise the dataset's owner."""

import warnings
from collections.abc import Mapping

from tqdm import tqdm

from ffcv_bridge.beton.reading.checks import RAW
from ffcv_bridge.beton.writing.columns import Cell
from ffcv_bridge.beton.writing.records import Sample
from ffcv_bridge.utils.errors import KEEPING_CLASS_IDS

_NOTABLE_BYTES = 100_000_000
_SAMPLES_TO_ESTIMATE = 16


class Reviewer:
    """Reports each concern once, and at once, so that a long run can be stopped early."""

    def __init__(self, expected: int | None, is_raw_wanted: bool) -> None:
        self.kept = self.cleaned = self.uncompressed = self.skipped = 0
        self._expected = expected
        self._is_size_known = is_raw_wanted
        self._samples = self._bytes = self._raw_bytes = 0
        self._modes: dict[str, str | None] = {}  # Of each field's first image, until one differs.

    def review(self, sample: Sample, cells: Mapping[str, Cell]) -> None:
        self._samples += 1
        for name, cell in cells.items():
            self._bytes += len(cell.content)
            if cell.mode:
                self._compare_mode(sample, name, cell.mode)
            if cell.image:
                self.kept += cell.image.is_kept
                self.cleaned += cell.image.is_cleaned
            if cell.image and cell.image.mode == RAW:
                self.uncompressed += 1
                self._raw_bytes += len(cell.content)
        if self.uncompressed and not self._is_size_known:
            self._estimate_size()

    def _compare_mode(self, sample: Sample, name: str, mode: str) -> None:
        if (first := self._modes.setdefault(name, mode)) not in (mode, None):
            self._modes[name] = None
            warnings.warn(
                f"{sample.name} has a {name} of mode {mode}, but the first has mode {first}, so "
                "they may not fit in one batch. Save them in one mode, or read photos with "
                f'Decode("RGB"). {KEEPING_CLASS_IDS} Other such samples are not reported.',
                stacklevel=5,
            )

    def _estimate_size(self) -> None:
        count = self._expected or max(self._samples, 10_000)
        scale = count / self._samples
        is_sampled = self._samples >= _SAMPLES_TO_ESTIMATE or self._raw_bytes > _NOTABLE_BYTES
        is_largely_raw = 4 * self._raw_bytes > self._bytes
        if is_sampled and is_largely_raw and self._raw_bytes * scale > _NOTABLE_BYTES:
            self._is_size_known = True
            size = tqdm.format_sizeof(self._bytes * scale, "B")
            warnings.warn(
                f"Expect about {size} for {count:,} samples, as images are stored uncompressed "
                "where JPEG would change them. For a smaller file, ask for JPEG with quality=90 "
                "or --quality 90.",
                stacklevel=5,
            )
