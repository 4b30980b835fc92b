"""The task that runs programs on the samples that fit them, and their libraries on the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ffcv_bridge.adapters.calling.torch_state import one_torch_thread
from ffcv_bridge.lazy.fallback import Fallback
from ffcv_bridge.loading.runtime.batch import InFlightBatch, Pending
from ffcv_bridge.loading.runtime.tasks.base import Placement, Task
from ffcv_bridge.loading.runtime.tasks.program import MemoryImages, RunProgram
from ffcv_bridge.utils.errors import SampleError, TransformError


@dataclass(frozen=True)
class RunOrFallBack(Task):
    """Runs a program on each input. Returns their one output, or else a tuple of all.

    A sample that one program refuses falls back in all, so a Joint's fields get the same draws.
    """

    programs: tuple[RunProgram, ...]
    # One for each output of a single program, or one that takes and returns a tuple of fields.
    fallbacks: Sequence[Fallback]
    # These replace the programs when all samples fit. They leave tables to `UploadAndLookUp`.
    byte_programs: tuple[RunProgram, ...] = ()
    placement = Placement.POOL
    may_overwrite = False

    def run(self, batch: InFlightBatch, *values: Any) -> Pending:
        try:
            runs = _start(self.byte_programs or self.programs, batch, values)
            return Pending(lambda: _pack(_wait(runs)))
        except TransformError:
            can_split = all(_has_rows(value, len(batch.indices)) for value in values)
            if not (self.fallbacks and can_split):
                raise
        return self._run_by_rows(batch, values)

    def _run_by_rows(self, batch: InFlightBatch, values: Sequence[Any]) -> Pending:
        samples = list(zip(*values, strict=True))
        refusals = list(map(self._find_refusal, samples))
        results: list[Sequence[object]] = [()] * len(samples)
        if fitting := [row for row, refusal in enumerate(refusals) if refusal is None]:
            inputs = [[value[row] for row in fitting] for value in values]
            outputs = _wait(_start(self.programs, batch.select(fitting), inputs))
            for row, *result in zip(fitting, *outputs, strict=True):
                results[row] = result

        def fall_back(rows: slice) -> None:
            for row in range(rows.start, rows.stop):
                if refusal := refusals[row]:
                    results[row] = self._fall_back(batch, row, _pack(samples[row]), refusal)

        def finish(_: object) -> object:
            return _pack([list(column) for column in zip(*results, strict=True)])

        return batch.spread(fall_back, finish)

    def _find_refusal(self, sample: tuple[object, ...]) -> SampleError | None:
        for program, value in zip(self.programs, sample, strict=True):
            assert isinstance(program.source, MemoryImages)
            if refusal := program.source.find_refusal(value):
                return refusal
        return None

    def _fall_back(
        self, batch: InFlightBatch, row: int, sample: object, refusal: SampleError
    ) -> Any:
        key = int(batch.keys[row])
        try:
            with one_torch_thread():
                results = [fallback.apply(sample, key, refusal) for fallback in self.fallbacks]
        except SampleError as error:
            raise error.name_sample(f"sample {batch.indices[row]}") from error.__cause__
        return results[0] if self.programs[1:] else results


def _start(
    programs: Sequence[RunProgram], batch: InFlightBatch, values: Sequence[object]
) -> list[Pending]:
    return [program.run(batch, value) for program, value in zip(programs, values, strict=True)]


def _wait(runs: Sequence[Pending]) -> list[Any]:
    """Return the outputs of all programs, in one flat list."""
    outputs: list[Any] = []
    for run in runs:
        result = run.wait()
        outputs += result if type(result) is tuple else [result]
    return outputs


def _pack(values: Sequence[object]) -> object:
    return tuple(values) if values[1:] else values[0]


def _has_rows(value: object, count: int) -> bool:
    return isinstance(value, list) or getattr(value, "shape", ())[:1] == (count,)
