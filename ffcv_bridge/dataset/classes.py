"""The list of class names that lies beside a dataset."""

import json
from pathlib import Path

from ffcv_bridge.errors import DataError, describe_exception


def find_classes_file(dataset: Path) -> Path:
    return dataset.with_suffix(".classes.json")


def read_classes(dataset: Path) -> list[str] | None:
    """Return the names in label order, or None if the dataset has none."""
    path = find_classes_file(dataset)
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError as error:
        problem = f"{path} is not valid JSON ({describe_exception(error)})."
        raise DataError(problem, remedy="Correct or delete it.") from error
