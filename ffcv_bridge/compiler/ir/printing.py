"""Prints expressions and descriptions as Python-like text."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.expressions import Expression, Value

_INFIX = {"less": ("<", 0), "add": ("+", 1), "subtract": ("-", 1)}  # With their precedence.
_INFIX |= {"multiply": ("*", 2), "divide": ("/", 2)}


def format_description(description: d.Description) -> str:
    """Format a description, omitting the fields that have their default value."""
    return _Printer(description).format_root()


def format_values(values: Sequence[Value]) -> str:
    return _Printer(tuple(values)).format_root()


class _Printer:
    """Gives a name to each expression that is used twice, to show that it is a single draw."""

    def __init__(self, root: object) -> None:
        self._root = root
        self._uses: Counter[Expression] = Counter()
        self._definitions: dict[Expression, str] = {}
        self._count_uses(root)

    def format_root(self) -> str:
        roots = self._root if isinstance(self._root, tuple) else [self._root]
        text = ", ".join(map(self.format, roots))
        definitions = enumerate(self._definitions.values())
        names = [f"t{number} = {definition}" for number, definition in definitions]
        return f"{text} where {', '.join(names)}" if names else text

    def format(self, value: object, precedence: int = 0) -> str:
        if isinstance(value, Expression):
            if self._uses[value] == 1 or not value.operands:
                return self._format_expression(value, precedence)
            if value not in self._definitions:
                self._definitions[value] = self._format_expression(value, 0)
            return f"t{list(self._definitions).index(value)}"
        if isinstance(value, tuple):
            return f"[{', '.join(map(self.format, value))}]"
        if isinstance(value, d.Description) and value is not self._root:  # It has its own draws.
            return format_description(value)
        if dataclasses.is_dataclass(value):
            fields = [f"{name}={self.format(member)}" for name, member in _list_fields(value)]
            return f"{type(value).__name__}({', '.join(fields)})"
        return f"{value:.6g}" if isinstance(value, float) else str(value)

    def _format_expression(self, expression: Expression, precedence: int) -> str:
        operator = expression.operator
        operands = expression.operands
        if operator not in _INFIX:
            return f"{operator}({', '.join(map(self.format, operands))})" if operands else operator
        symbol, own = _INFIX[operator]
        text = f"{self.format(operands[0], own or 1)} {symbol} {self.format(operands[1], own + 1)}"
        return f"({text})" if own < precedence else text

    def _count_uses(self, value: object) -> None:
        children: Sequence[object] = value if isinstance(value, tuple) else ()
        if isinstance(value, Expression):
            self._uses[value] += 1
            children = value.operands if self._uses[value] == 1 else ()
        elif isinstance(value, d.Description) and value is not self._root:
            return
        elif dataclasses.is_dataclass(value):
            children = [member for _, member in _list_fields(value)]
        for child in children:
            self._count_uses(child)


def _list_fields(value: Any) -> list[tuple[str, Any]]:
    shown = [field for field in dataclasses.fields(value) if field.repr]
    return [
        (field.name, own) for field in shown if (own := getattr(value, field.name)) != field.default
    ]
