"""What a worker keeps from one request to the next."""

import gc
from contextlib import closing

from ffcv_bridge.adapters.calling.calls import Call
from ffcv_bridge.adapters.calling.conversion import Conversion
from ffcv_bridge.loading.runtime.resources import Resources
from ffcv_bridge.loading.workers.worker import WorkItem


class CountCopies:
    """Returns how many instances its worker held when this one was loaded."""

    def __init__(self):
        self.count = 0

    def __setstate__(self, _):
        gc.collect()
        self.count = sum(type(value).__name__ == "CountCopies" for value in gc.get_objects())

    def __call__(self, _):
        return self.count


def test_a_worker_drops_a_dead_chain_before_it_loads_the_next():
    """Otherwise each worker would need twice the memory of its transforms at each epoch."""
    calls = [Call(CountCopies(), Conversion())]
    with closing(Resources(1, 1)) as resources:
        for _ in range(3):
            chain = resources.workers.send(calls, owner=0)
            reply = resources.workers.apply(chain, WorkItem([0], [None], [[]], False))
            assert reply == ([1], None)
            del chain
