"""Numbers labels by a given list of classes, so that the splits of a dataset agree."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ffcv_bridge.beton.writing.columns import is_array, name_faults, to_number, to_numpy
from ffcv_bridge.beton.writing.records import UNLABELLED, Mismatch, Sample, normalize_class, refuse


def check_classes(classes: object) -> list[str]:
    names = []
    if isinstance(classes, Iterable) and not isinstance(classes, str | set | dict):
        names = list(classes)
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"The classes must be a list of names, not {classes!r:.60}.")
    return list(map(str.__str__, names))  # `str` would give an enum member's name.


class Numbering:
    """Makes each class number in a field the position of its name among the `new` classes."""

    def __init__(self, field: str, old: list[str] | None, new: list[str]) -> None:
        """If the source has no `old` names, its numbers are taken to follow the `new` ones."""
        self._field = field
        self._old = new if old is None else old
        self._new = new
        self._numbers = defaultdict[str, list[int]](list)
        for number, name in enumerate(new):
            self._numbers[normalize_class(name)].append(number)

    def renumber(self, sample: Sample) -> Sample:
        if self._field not in sample.record:
            raise refuse(
                f"{sample.name} has no {self._field!r} to number, only {list(sample.record)}.",
                "Store that field, or leave {classes} out.",
            )
        with name_faults(sample, self._field):
            label = self._convert(sample.record[self._field])
        return replace(sample, record=sample.record | {self._field: label})

    def _convert(self, label: object) -> object:
        if isinstance(label, str):
            return self._look_up(label) if normalize_class(label) else UNLABELLED
        if isinstance(number := to_number(label), int):
            return self._convert_number(number)
        if is_array(label) and (old := to_numpy(label)).shape == (len(self._old),):
            vector = np.zeros(len(self._new), old.dtype)
            for position in np.flatnonzero(old).tolist():
                vector[self._convert_number(position)] = old[position]
            return vector
        if isinstance(label, list) and all(map(_is_annotation, label)):
            return [item | {"category_id": self._convert(item["category_id"])} for item in label]
        raise Mismatch("Make it a class's name or number, or a vector with a value for each class.")

    def _convert_number(self, number: int) -> int:
        if number >= len(self._old):
            raise Mismatch(f"Only the classes 0 to {len(self._old) - 1} have names. Check it.")
        # A negative number marks an unlabelled sample. A name may repeat, as "N/A" does in COCO.
        if number < 0 or self._new[number : number + 1] == [self._old[number]]:
            return number
        return self._look_up(self._old[number])

    def _look_up(self, name: str) -> int:
        alike = self._numbers.get(normalize_class(name), [])
        # Class folders may differ only in how their accents are encoded.
        numbers = [item for item in alike if self._new[item] == name] or alike
        if len(numbers) != 1:
            fault = "is repeated" if numbers else "is not"
            raise Mismatch(f"{name!r} {fault} among the given classes. Correct them or the label.")
        return numbers[0]


def _is_annotation(value: object) -> bool:
    return isinstance(value, dict) and "category_id" in value
