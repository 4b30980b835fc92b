"""Measures images per second. Contenders alternate, an epoch each, and medians are compared."""

import statistics
import tempfile
from contextlib import ExitStack

from benchmarks.contenders import (
    BEFORE,
    DATA_LOADER,
    DECODING,
    NAMES,
    NO_LOADER,
    OURS,
    PEERS,
    STOCK,
    UNMIXED,
    Contender,
    can_run,
)
from benchmarks.setting import make_parser, write_for


def measure_rates(entries, recipe, path, rounds, **options):
    """Return the images per second in each round, for each (name, workers) entry."""
    with ExitStack() as stack:
        started = [Contender(name, recipe, path, workers, **options) for name, workers in entries]
        contenders = list(map(stack.enter_context, started))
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
        for name in (DATA_LOADER, STOCK, *PEERS, DECODING, NO_LOADER, UNMIXED, OURS + BEFORE)
        if (name, workers) in medians
    ]
    print(f"\n| {recipe} | workers | images/s | range | x " + " | x ".join(baselines) + " |")
    print("|---" * (4 + len(baselines)) + "|")
    for entry, each in rates.items():
        ratios = [f"{medians[entry] / medians[name, entry[1]]:.2f}" for name in baselines]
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
    parser.add_argument("--scaling", type=int, nargs="+", default=[], help="other worker counts")
    parser.add_argument("--batch-size", type=int, help="by default the recipe's, mostly 64")
    parser.add_argument("--as-published", action="store_true", help="keep the photos' own bytes")
    parser.add_argument("--train", action="store_true", help="train ResNet-18 on a GPU")
    parser.add_argument("--before", help="another checkout, with its extension built")
    options = parser.parse_args()
    counts = dict.fromkeys([*options.scaling, options.workers])
    settings = {"before": options.before, "batch_size": options.batch_size, "trains": options.train}
    with tempfile.TemporaryDirectory() as folder:
        for recipe in options.recipes:
            path = write_for(recipe, options.photos, options.samples, folder, options.as_published)
            names = [name for name in options.contenders if can_run(name, recipe, options.train)]
            repeated = [name for name in names if OURS in name and name != UNMIXED]
            names += [name + BEFORE for name in repeated if options.before]
            entries = [(name, workers) for workers in counts for name in names]
            rates = measure_rates(entries, recipe, path, options.rounds, **settings)
            report(recipe, rates, options.workers)


if __name__ == "__main__":
    main()
