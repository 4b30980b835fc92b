"""The list of class names that lies beside a dataset."""

import json
import os
from pathlib import Path

from ffcv_bridge.utils.errors import DataError, describe_exception


def find_classes_file(dataset: Path) -> Path:
    """Return the list's path. A symbolic link shares its target's, if it has none of its own."""
    own = dataset.with_suffix(".classes.json")
    if not dataset.is_symlink() or os.path.exists(own):
        return own
    shared = dataset.resolve().with_suffix(".classes.json")
    return shared if os.path.exists(shared) else own


class ClassesFile:
    """The list as it was when the dataset was opened: `write` may replace both files later."""

    def __init__(self, dataset: Path) -> None:
        self._path = find_classes_file(dataset)
        self._content: bytes | OSError
        try:
            self._content = self._path.read_bytes()
        except OSError as error:  # It matters only to those who ask for the names.
            self._content = error.with_traceback(None)

    def parse(self) -> list[str] | None:
        """Return the names in label order, or None if the dataset has none."""
        if isinstance(self._content, FileNotFoundError):
            return None
        if isinstance(self._content, OSError):
            raise self._content
        try:
            names = json.loads(self._content)
            if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
                raise ValueError(f"it holds {names!r:.60}")
        except (ValueError, RecursionError) as error:
            problem = f"{self._path} is not a JSON list of names ({describe_exception(error)})."
            raise DataError(problem, remedy="Correct or delete it.") from error
        return names


def read_classes(dataset: Path) -> list[str] | None:
    return ClassesFile(dataset).parse()
