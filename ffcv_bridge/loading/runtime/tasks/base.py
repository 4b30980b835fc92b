"""The base class of tasks, and helpers for their error messages."""

from collections.abc import Callable
from enum import Enum
from typing import Any

from ffcv_bridge.compiler.ir.descriptions import Reading
from ffcv_bridge.loading.runtime.batch import InFlightBatch
from ffcv_bridge.utils.errors import TransformError, describe_exception


class Placement(Enum):
    """Where a task runs."""

    STAGE = "stage"  # On the thread of its stage.
    POOL = "pool"  # On the thread pool or in workers. Its result is ready in the next stage.
    CALLER = "caller"  # On the thread that calls `next()`.


class Task:
    """A unit of work on a batch.

    A value is an array or a tensor with a row for each sample. Between tasks that work on single
    samples it may instead be a list, if the samples differ in size or are not arrays.
    """

    # `run(batch, *values)` returns a value, or a `Pending` for it.
    run: Callable[..., Any]

    @property
    def placement(self) -> Placement:
        return Placement.STAGE

    @property
    def may_overwrite(self) -> bool:
        """Whether it may change its inputs, or pass them on to a task that does."""
        return True

    def __str__(self) -> str:
        return type(self).__name__


class DescribedTask(Task):
    """A task that kernels may replace."""

    # Returns its effect on a uint8 RGB image, or None if kernels would give other pixels.
    read: Callable[[], Reading | None]


def describe_batch(batch: InFlightBatch) -> str:
    shown = ", ".join(map(str, batch.indices[:8].tolist()))
    return f"the batch of samples {shown}{', ...' if len(batch.indices) > 8 else ''}"


def make_step_error(
    site: str, error: BaseException, samples: str, advice: str = ""
) -> TransformError:
    """Return the error for a step that raised `error`."""
    step_error = TransformError(
        f"{site} failed on {samples}: {describe_exception(error)}.",
        remedy=f"The traceback above shows where to fix it.{advice}",
        cli_remedy=f"`ffcv-bridge --traceback ...` shows where to fix it.{advice}",
    )
    step_error.__cause__ = error
    return step_error
