"""Measures images per second for `write` on JPEGs that keep their bytes, and for indexing."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.photos import write_as_published
from benchmarks.setting import make_parser

TIMED = """
import contextlib, sys, time
{setup}
from pathlib import Path
folder, path = map(Path, sys.argv[1:])
start = time.perf_counter()
{statement}
print(time.perf_counter() - start)
"""
WRITE = TIMED.format(setup="from ffcv_bridge import write", statement="write(folder, path)")
INDEX = TIMED.format(
    setup="from ffcv_bridge import write; from ffcv_bridge.cli import main",
    statement="with contextlib.redirect_stdout(sys.stderr): main(['index', str(path)])",
)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--before", help="another checkout, with its extension built")
    options = parser.parse_args()
    jobs = {"write": (WRITE, None), "index": (INDEX, None)}
    if options.before:
        jobs |= {"write, before": (WRITE, options.before), "index, before": (INDEX, options.before)}
    rates = {name: [] for name in jobs}
    with tempfile.TemporaryDirectory() as folder:
        write_as_published(path := Path(folder, "photos.beton"), options.photos, options.samples)
        for _ in range(options.rounds):
            for name, (code, checkout) in jobs.items():
                command = sys.executable, "-c", code, path.with_suffix(".links"), path
                seconds = float(subprocess.check_output(command, cwd=checkout))
                rates[name].append(options.samples / seconds)
    for name, each in rates.items():
        print(f"{name}: {statistics.median(each):,.0f} ({min(each):,.0f} to {max(each):,.0f})")


if __name__ == "__main__":
    main()
