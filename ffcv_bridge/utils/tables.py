"""Formats text tables, for the plan and the command line."""

from collections.abc import Sequence


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = [*("-" * width for width in widths[:-1]), "-" * len(header[-1])]
    return "\n".join(
        "  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, rule, *rows)
    )
