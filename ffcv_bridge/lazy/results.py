"""Makes the lazy values in a result real, before it goes to code that is not compiled."""

from numbers import Number
from typing import TypeVar

from ffcv_bridge.adapters.calling.contents import search
from ffcv_bridge.compiler.ir.samples import find_kind, materialize
from ffcv_bridge.utils.trees import list_leaves

Result = TypeVar("Result")

_MAX_SEARCHED = 256  # In an object of an unknown class. A value that is missed stays valid.


def materialize_result(result: Result) -> Result:
    for leaf in list_leaves(result):
        if not (isinstance(leaf, Number | str | None) or find_kind(materialize(leaf))):
            for found in search(leaf, _MAX_SEARCHED):
                materialize(found.value)
    return result
