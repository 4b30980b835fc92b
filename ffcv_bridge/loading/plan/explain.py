"""Builds the table that `Loader.explain()` shows to users."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ffcv_bridge.beton.reading.index import describe_indexing
from ffcv_bridge.compiler.ir.samples import name_dtype
from ffcv_bridge.compiler.ir.spec import CPU
from ffcv_bridge.loading.plan.entries import Implied
from ffcv_bridge.loading.plan.graph import Graph, Row
from ffcv_bridge.loading.runtime.tasks.lookup import UploadAndLookUp
from ffcv_bridge.utils.explanation import Plan, PlannedStep


def explain(graph: Graph) -> Plan:
    notes = *_note_uploads(graph), *_advise_indexing(graph)
    return Plan(tuple(map(explain_row, list_rows(graph))), notes)


def _note_uploads(graph: Graph) -> Iterable[str]:
    return dict.fromkeys(
        f"Field {step.entry.field!r} is sent to {step.spec.device} as uint8, "
        f"where a look-up table makes it {name_dtype(step.spec.dtype)}."
        for step in graph.steps
        if isinstance(step.action, UploadAndLookUp)
    )


def _advise_indexing(graph: Graph) -> Iterator[str]:
    for field in graph.fields:
        if not (field.index and field.index.is_usable) and field.holds_jpegs:
            command = describe_indexing(field.path)
            yield f"JPEGs decode faster with an index. Run {command} to make one."
            return


def list_rows(graph: Graph) -> list[Row]:
    """Return the rows by field, and then in the order in which the user wrote them."""
    # A choice with several draws has a step per child and turn. Each child is listed once.
    rows = [row for step in graph.steps for row in step.rows]
    rows = [row for row in rows if not any(pick.turn for pick in row.entry.picks)]
    rows.sort(key=lambda row: row.entry.number)
    fields = [row.entry.field for row in rows]
    return sorted(rows, key=lambda row: fields.index(row.entry.field))


def explain_row(row: Row) -> PlannedStep:
    entry = row.entry
    if inner := row.inner:
        details = inner.name, inner.runs, inner.given, inner.reason
        return PlannedStep(entry.field, *details, entry.view, entry.name)
    step = PlannedStep(entry.field, entry.name, "compiled", row.given, None, entry.view)
    if row.reason is None:
        is_ffcv = entry.is_operation and not isinstance(entry.transform, Implied)
        return replace(step, runs="ffcv") if is_ffcv else step
    if row.device != CPU:
        return replace(step, runs="device")
    reason = row.reason
    if entry.picks:
        chooser = entry.picks[0].chooser
        where = "" if chooser == entry.name else f" in {chooser}"
        reason += f"; it gets only the samples that draw it{where}"
    return replace(step, runs="python", reason=reason)
