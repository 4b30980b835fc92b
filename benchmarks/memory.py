"""Measures each loader's memory: over many epochs, after early breaks, and with 10x the data."""

import statistics
import tempfile

from benchmarks.contenders import DATA_LOADER, OURS, UNCOMPILED, Contender
from benchmarks.setting import make_parser, write_for


def measure_peak(contender):
    """Return the peak memory during an epoch, so that in-flight batches are counted."""
    readings = []
    contender.time_epoch(meanwhile=lambda: readings.append(contender.measure_megabytes()))
    return max(readings)


def report_per_worker(recipe, path, workers):
    print(f"\n| {recipe}, MB | 1 worker | {workers} workers | each further one |\n{'|---' * 4}|")
    for name in (OURS, DATA_LOADER):
        peaks = []
        for count in (1, workers):
            with Contender(name, recipe, path, count) as contender:
                peaks.append(statistics.median(measure_peak(contender) for _ in range(3)))
        peaks.append((peaks[1] - peaks[0]) / (workers - 1))
        print(f"| {name} | " + " | ".join(f"{each:,.0f}" for each in peaks) + " |", flush=True)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--breaks", type=int, default=200, help="epochs left after one batch")
    parser.add_argument("--per-worker", action="store_true", help="compare 1 worker with --workers")
    names = [OURS, UNCOMPILED, DATA_LOADER]
    parser.add_argument("--contenders", nargs="+", choices=names, default=names, metavar="NAME")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for recipe in options.recipes:
            small = write_for(recipe, options.photos, options.samples, folder)
            if options.per_worker:
                report_per_worker(recipe, small, options.workers)
                continue
            large = write_for(recipe, options.photos, 10 * options.samples, folder)
            later = f"epoch {options.epochs} | after {options.breaks} breaks"
            print(f"\n| {recipe}, MB | epoch 2 | {later} | ten times the data |\n{'|---' * 5}|")
            for name in options.contenders:
                with Contender(name, recipe, small, options.workers) as contender:
                    peaks = [measure_peak(contender)]
                    for _ in range(options.epochs - 3):
                        contender.time_epoch()
                    peaks.append(measure_peak(contender))
                    contender.time_epoch(breaks=options.breaks)
                    peaks.append(measure_peak(contender))
                with Contender(name, recipe, large, options.workers) as contender:
                    peaks.append(measure_peak(contender))
                print(
                    f"| {name} | " + " | ".join(f"{each:,.0f}" for each in peaks) + " |", flush=True
                )


if __name__ == "__main__":
    main()
