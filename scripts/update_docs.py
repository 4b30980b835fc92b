"""Writes the parts of the docs that follow from the code and from the measured figures."""

import contextlib
import re
import tempfile
from pathlib import Path

import numpy as np

from ffcv_bridge import write
from ffcv_bridge.adapters.registry import ADAPTERS

DOCS = Path(__file__).parents[1] / "docs"


def list_compiled():
    packages_by_names = {}  # Packages with the same transforms share a row.
    for adapter in ADAPTERS:
        if adapter.readers:
            names = ", ".join(
                f"`{name}`" for name in sorted({*adapter.containers, *adapter.readers})
            )
            package = adapter.distribution or adapter.package
            packages_by_names.setdefault(names, []).append(f"`{package}`")
    rows = [
        f"| {', '.join(sorted(group))} | {names} |" for names, group in packages_by_names.items()
    ]
    table = "\n".join(["| Package | Transforms and compositions |", "|---|---|", *sorted(rows)])
    page = (DOCS / "compiled.md").read_text()
    return re.sub(r"(?s)(<!-- generated[^\n]*\n).*?(<!-- end)", rf"\1\n{table}\n\n\2", page)


def print_passes():
    """Run the page's own example, and put each text that it makes under its marker."""
    page, names = (DOCS / "architecture.md").read_text(), {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write([(np.zeros((48, 48, 3), np.uint8), 0)] * 4, "train.beton", quality=90)
        exec(re.search(r"(?s)```python\n(.*?)```", page)[1], names)
    pattern = r"(?s)(<!-- generated: (\w+) -->\n```text\n).*?(```)"
    return re.sub(pattern, lambda it: f"{it[1]}{names['passes'][it[2]]}\n{it[3]}", page)


def draw_chart():
    section = (DOCS / "performance.md").read_text().split("## Recipes")[1].split("\n## ")[0]
    ratios = re.findall(r"(?m)^\| `(\w+)` \|[^|]*\| ([\d.]+) \|", section)
    ratios = [("DataLoader", 1.0)] + [(name, float(it)) for name, it in ratios]
    unit, height = 400 / max(ratio for _, ratio in ratios), 44 + 22 * len(ratios)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="600" height="{height}" '
        'font-family="sans-serif" font-size="13">',
        f'<rect width="600" height="{height}" fill="white"/>',
        '<text x="140" y="20" font-weight="bold">Images per second, against a DataLoader</text>',
    ]
    for row, (name, ratio) in enumerate(ratios):
        top, colour = 34 + 22 * row, "#2b6cb0" if row else "#a0aec0"
        parts += [
            f'<text x="132" y="{top + 12}" text-anchor="end">{name}</text>',
            f'<rect x="140" y="{top}" width="{ratio * unit:.0f}" height="16" fill="{colour}"/>',
            f'<text x="{146 + ratio * unit:.0f}" y="{top + 12}">{ratio:.1f}x</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


GENERATED = {"architecture.md": print_passes, "compiled.md": list_compiled, "speed.svg": draw_chart}

if __name__ == "__main__":
    for name, generate in GENERATED.items():
        (DOCS / name).write_text(generate())
