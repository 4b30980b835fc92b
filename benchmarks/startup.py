"""Measures the seconds from `Loader(...)` to the first batch, each time in a new process."""

import os
import statistics
import tempfile

from benchmarks.contenders import BEFORE, OURS, OURS_ON_STOCK, STOCK, Contender, can_run
from benchmarks.setting import make_parser, write_for


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--before", help="another checkout, with its extension built")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for recipe in options.recipes:
            path = write_for(recipe, options.photos, options.samples, folder)
            entries = [
                (OURS, "cold"),
                (OURS, "warm"),
                (OURS_ON_STOCK, "partly warm"),
                (STOCK, "none"),
            ]
            if options.before:
                entries[2:] = (OURS + BEFORE, "cold"), (OURS + BEFORE, "warm")
            seconds = {entry: [] for entry in entries if can_run(entry[0], recipe)}
            for _ in range(options.rounds):
                environment = {**os.environ, "NUMBA_CACHE_DIR": tempfile.mkdtemp(dir=folder)}
                for (name, _), times in seconds.items():
                    settings = options.workers, environment, options.before
                    with Contender(name, recipe, path, *settings) as contender:
                        times.append(contender.seconds_to_first_batch)
            print(f"\n| {recipe} | cache | seconds |\n|---|---|---|")
            for (name, cache), times in seconds.items():
                print(f"| {name} | {cache} | {statistics.median(times):.2f} |", flush=True)


if __name__ == "__main__":
    main()
