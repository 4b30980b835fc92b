"""Finds the steps whose results leave the loader only as copies on a device.

Only those steps may write to pinned memory. A copy from pinned memory returns before it has read
its source, so the user's own `.to(device, non_blocking=True)` would race with the block's reuse.
"""

from ffcv_bridge.compiler.ir.spec import CPU
from ffcv_bridge.loading.plan.actions import Action
from ffcv_bridge.loading.plan.graph import Graph, Step
from ffcv_bridge.loading.runtime.tasks.arrange import Arrange
from ffcv_bridge.loading.runtime.tasks.lookup import UploadAndLookUp


def find_uploaded(graph: Graph) -> frozenset[Step]:
    """Return the steps that copy to a device, and those that feed nothing but such steps."""
    found: set[Step] = set()
    for step in reversed(graph.steps):
        if step.spec.device == CPU:
            is_uploaded = all(user in found for user in graph.users[step])
        else:
            is_uploaded = _takes_host_arrays(step.action)
        if is_uploaded:
            found.add(step)
    return frozenset(found)


def _takes_host_arrays(task: Action | None) -> bool:
    if isinstance(task, UploadAndLookUp):
        return True
    return isinstance(task, Arrange) and task.before.kind is not None and task.before.device == CPU
