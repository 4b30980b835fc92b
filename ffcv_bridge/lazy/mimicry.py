"""Lets the class of a lazy value pass for the class of the real one, in all but `is`."""

from typing import Any

set_class = vars(object)["__class__"].__set__


class Mimic(type):
    """Makes `type(value) == cls` true, and finds the value in dicts that are keyed by `cls`."""

    mimicked: type

    def __new__(mcs, name: str, bases: tuple[type, ...], body: dict[str, Any], mimics: type) -> Any:
        body |= {"mimicked": mimics, "__class__": property(lambda self: mimics)}
        return super().__new__(mcs, mimics.__name__, bases, body)

    def __init__(cls, name: str, bases: tuple[type, ...], body: dict[str, Any], mimics: type):
        super().__init__(name, bases, body)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.mimicked

    def __ne__(cls, other: object) -> bool:
        return not cls == other

    def __hash__(cls) -> int:
        return hash(cls.mimicked)

    def __repr__(cls) -> str:
        return repr(cls.mimicked)
