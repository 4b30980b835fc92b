"""The context of planning: everything that the passes need besides the graph."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ffcv_bridge.beton.reading.storage import Storage
from ffcv_bridge.loading.plan.entries import Entry
from ffcv_bridge.loading.plan.probing import Prober
from ffcv_bridge.loading.runtime.resources import Resources
from ffcv_bridge.loading.workers.pool import PickledChain

if TYPE_CHECKING:
    from ffcv_bridge.loading.plan.worker_parity import WorkerBaseline


@dataclass
class Context:
    """Planning state that lasts across epochs, so that each check and warning happens only once."""

    prober: Prober
    compile: bool
    # None inside a stock FFCV loader, where we run no workers and seed no generators.
    storage: Storage | None = None
    code: dict[Hashable, Any] = field(default_factory=dict)  # Functions that operations generated.
    differences: dict[Hashable, str | None] = field(default_factory=dict)  # Of the parity check.
    repeated: set[int] = field(default_factory=set)  # Salts of steps whose draws were checked.
    # For each chain that has been tried in a worker, the rounds that later epochs repeat.
    compared: dict[tuple[str, ...], set[int]] = field(default_factory=dict)
    # For each chain of the last plan, what shows whether that plan can be reused.
    baselines: dict[PickledChain, "WorkerBaseline"] = field(default_factory=dict)
    warned: set[Hashable] = field(default_factory=set)

    @property
    def resources(self) -> Resources:
        return self.prober.resources

    def warn_once(self, entry: Entry, text: str) -> None:
        # A Joint's composition and its parts are all probed, and have one position.
        if (key := (entry.field, entry.view, entry.position, text)) not in self.warned:
            self.warned.add(key)
            warnings.warn(f"{entry.site}: {text}.", stacklevel=1)
