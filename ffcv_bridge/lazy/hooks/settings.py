"""Finds what was compiled for an object's settings, by comparing all of them at each call."""

import pickle
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from ffcv_bridge.adapters.base import UNEXPECTED_RELEASE
from ffcv_bridge.adapters.calling.torch_state import default_torch_state
from ffcv_bridge.compiler.ir.descriptions import Declined
from ffcv_bridge.lazy.scope import run_unhooked

Result = TypeVar("Result")

_MAX_ENTRIES = 256


class SettingsCache(Generic[Result]):
    """Pickles tell 1 from 1.0, and hold an array's values, so equal keys mean equal settings."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, Result | str] = {}

    def find(self, settings: Any, inputs: Hashable, compile: Callable[[], Result]) -> Result:
        """Return what `compile` returns. If it raises `Declined`, so does every later call."""
        try:
            key = pickle.dumps(settings), inputs
        except Exception:  # An object's `__reduce__` may raise anything.
            raise Declined("its settings cannot be compared") from None
        if (entry := self._entries.get(key)) is None:
            if len(self._entries) >= _MAX_ENTRIES:
                self._entries.clear()
            try:
                with default_torch_state():
                    entry = run_unhooked(compile)
            except Declined as declined:
                entry = str(declined)
            except UNEXPECTED_RELEASE as error:
                entry = f"its settings are not as expected ({error})"
            self._entries[key] = entry
        if isinstance(entry, str):
            raise Declined(entry)
        return entry
