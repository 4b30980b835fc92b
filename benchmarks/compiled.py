"""Measures `compile(dataset)` against the plain Dataset, both in torch's `DataLoader`.

Each runs in a process of its own. They alternate, an epoch each, and medians are compared.
"""

import argparse
import multiprocessing
import pickle
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset

from benchmarks import recipes
from benchmarks.photos import limit_opencv
from benchmarks.torch_datasets import CASES, make_files


def make_loader(case, options, is_compiled):
    dataset, arguments = CASES[case](options.folder)
    if is_compiled:
        from ffcv_bridge import compile

        if case == "stored":
            from ffcv_bridge import Dataset

            dataset = Dataset(options.folder / "photos.beton", recipes.basic())
        dataset = compile(dataset)
    limit_opencv(None)
    return DataLoader(
        dataset,
        shuffle=not isinstance(dataset, IterableDataset),
        num_workers=options.workers,
        persistent_workers=options.workers > 0 and not options.fresh_workers,
        **arguments,
    )


def serve(connection, *arguments):
    """Reply to each request with a result of the function that it names."""
    loader = make_loader(*arguments)
    while function := connection.recv():
        connection.send_bytes(pickle.dumps(function(loader)))


def read_first_batch(loader):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    return [leaf for leaf in tree_leaves(next(iter(loader))) if torch.is_tensor(leaf)]


def time_epoch(loader):
    """Return samples per second."""
    start = time.perf_counter()
    count = sum(len(batch[1]) for batch in loader) if loader.batch_size is None else None
    if count is None:
        count = len(loader.dataset)
        for _ in loader:
            pass
    return count / (time.perf_counter() - start)


def measure_megabytes(loader):
    """Return the memory of all processes, in the middle of an epoch."""
    batches = iter(loader)
    for _ in range(5):
        batch = next(batches)
        for leaf in filter(torch.is_tensor, tree_leaves(batch)):
            leaf.max()  # Pages count only where they have been touched.
    time.sleep(2)  # The workers fill their queues.
    processes = psutil.Process(), *psutil.Process().children(recursive=True)
    maps = [each for process in processes for each in process.memory_maps()]
    # A batch in torch's queue is in no process's PSS, as only a descriptor holds it.
    links = [link for process in processes for link in Path(f"/proc/{process.pid}/fd").iterdir()]
    queued = {str(link.resolve()): link for link in links if "/torch_" in str(link.resolve())}
    mapped = {each.path + suffix for each in maps for suffix in ("", " (deleted)")}
    unmapped = (queued[path] for path in queued.keys() - mapped)
    return (sum(each.pss for each in maps) + sum(link.stat().st_size for link in unmapped)) / 1e6


def break_epochs(loader):
    for _ in range(200):
        next(iter(loader))


def compare(case, options):
    context = multiprocessing.get_context("spawn")
    connections = []
    for is_compiled in (False, True):
        ours, theirs = context.Pipe()
        context.Process(target=start, args=(theirs, case, options, is_compiled)).start()
        theirs.close()
        connections.append(ours)

    def ask(function):
        return [each.send(function) or pickle.loads(each.recv_bytes()) for each in connections]

    pairs = zip(*ask(read_first_batch), strict=True)
    difference = max((plain - ours).abs().max().item() for plain, ours in pairs)
    ask(time_epoch)
    rounds = [ask(time_epoch) for _ in range(options.rounds)]
    plain, ours = map(statistics.median, zip(*rounds, strict=True))
    cells = [case, f"{plain:,.0f}", f"{ours:,.0f}", f"{ours / plain:.2f}", f"{difference:.3g}"]
    if options.memory:
        early = ask(measure_megabytes)
        for _ in range(options.memory):
            ask(time_epoch)
        ask(break_epochs)
        late = ask(measure_megabytes)
        cells += [
            f"{first:,.0f}, then {last:,.0f}" for first, last in zip(early, late, strict=True)
        ]
    print("| " + " | ".join(cells) + " |", flush=True)
    for connection in connections:
        connection.send(None)


def start(*arguments):
    multiprocessing.set_start_method("fork", force=True)
    serve(*arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder; by default scikit-image's photos")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--fresh-workers", action="store_true", help="not persistent ones")
    parser.add_argument("--samples", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory", type=int, help="also MB, before and after this many epochs")
    parser.add_argument("--folder", type=Path, help="keep the files there, for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        options.folder = options.folder or Path(temporary, "files")
        if not options.folder.exists():
            options.folder.mkdir()
            make_files(options.folder, options.photos, options.samples)
        titles = ["Dataset", "plain, samples/s", "compiled", "ratio", "largest difference"]
        titles += ["plain, MB", "compiled, MB"] if options.memory else []
        print("| " + " | ".join(titles) + " |\n" + "|---" * len(titles) + "|")
        for case in options.cases:
            compare(case, options)


if __name__ == "__main__":
    main()
