"""Measures images per second. Contenders alternate, an epoch each, and medians are compared."""

import statistics
import tempfile
from contextlib import ExitStack

from benchmarks.contenders import (
    BEFORE,
    DALI,
    DATA_LOADER,
    DECODING,
    NAMES,
    OURS,
    STOCK,
    Contender,
    can_run,
)
from benchmarks.setting import make_parser, write_for


def measure_rates(entries, recipe, path, rounds, before):
    """Return the images per second in each round, for each (name, workers) entry."""
    with ExitStack() as stack:
        contenders = [
            stack.enter_context(Contender(name, recipe, path, workers, before=before))
            for name, workers in entries
        ]
        rates = [[] for _ in entries]
        for number in range(rounds):
            for position in range(len(entries)):
                turn = (position + number) % len(entries)
                rates[turn].append(contenders[turn].time_epoch())
    return dict(zip(entries, rates, strict=True))


def report(recipe, rates, workers):
    medians = {entry: statistics.median(each) for entry, each in rates.items()}
    baselines = [
        name
        for name in (DATA_LOADER, STOCK, DALI, DECODING, OURS + BEFORE)
        if (name, workers) in medians
    ]
    print(f"\n| {recipe} | workers | images/s | range | x " + " | x ".join(baselines) + " |")
    print("|---" * (4 + len(baselines)) + "|")
    for entry, each in rates.items():
        ratios = [f"{medians[entry] / medians[name, workers]:.2f}" for name in baselines]
        cells = [
            *map(str, entry),
            f"{medians[entry]:,.0f}",
            f"{min(each):,.0f} to {max(each):,.0f}",
        ]
        print("| " + " | ".join([*cells, *ratios]) + " |", flush=True)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--contenders", nargs="+", choices=NAMES, default=NAMES, metavar="NAME")
    parser.add_argument("--scaling", action="store_true", help="also run each with one worker")
    parser.add_argument("--before", help="another checkout, with its extension built")
    options = parser.parse_args()
    counts = dict.fromkeys([options.workers, *([1] if options.scaling else [])])
    with tempfile.TemporaryDirectory() as folder:
        for recipe in options.recipes:
            path = write_for(recipe, options.photos, options.samples, folder)
            names = [name for name in options.contenders if can_run(name, recipe)]
            names += [name + BEFORE for name in names if options.before and OURS in name]
            entries = [(name, workers) for name in names for workers in counts]
            rates = measure_rates(entries, recipe, path, options.rounds, options.before)
            report(recipe, rates, options.workers)


if __name__ == "__main__":
    main()
