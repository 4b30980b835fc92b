"""Measures a loader's cost with many samples, a cold page cache, huge photos or large transforms.

Each measurement runs in its own process. `--before` names another checkout to compare with.
"""

import argparse
import gc
import json
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image


def write_many(path, count):
    """Write `count` raw images of 4 x 4 pixels directly. FFCV's writer would take minutes."""
    from ffcv import types
    from ffcv.reader import Reader

    from ffcv_bridge import write

    write([(np.zeros((4, 4, 3), np.uint8), 0)], path, raw=True)
    template, page = Reader(str(path)), 1 << 21
    metadata, table = np.resize(template.metadata, count), np.resize(template.alloc_table, count)
    table["sample_id"] = metadata["f1"] = np.arange(count)
    start = (metadata.nbytes // page + 2) * page
    table["ptr"] = metadata["f0"]["data_ptr"] = start + 64 * table["sample_id"]
    header = np.array([(2, 2, page, count, start + 64 * count)], types.HeaderType)
    with open(path, "wb") as file:
        for part in (header, template.field_descriptors, metadata):
            part.tofile(file)
        file.seek(start + 64 * count)
        table.tofile(file)


def count_private_bytes():
    """Return the PSS of this process and its workers, without the mapped dataset."""
    gc.collect()
    processes = psutil.Process(), *psutil.Process().children(recursive=True)
    maps = [each for process in processes for each in process.memory_maps()]
    return sum(each.pss for each in maps if not each.path.endswith(".beton"))


def read_status(name):
    """Return a /proc/self/status entry in bytes. `ru_maxrss` would start at the parent's peak."""
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def make_loader(path, steps=None, batch_size=64, order="RANDOM", **arguments):
    import torchvision.transforms as T
    from ffcv.loader import OrderOption

    from ffcv_bridge import Loader

    pipelines = {"image": steps or [T.RandomResizedCrop(32)]}
    options = {"order": OrderOption[order], "seed": 0, "pipelines": pipelines, **arguments}
    return Loader(path, batch_size, 2, **options)


def measure_many(folder, name, order, os_cache):
    next(iter(make_loader(folder / "few.beton", order=order, os_cache=os_cache)))  # Loads kernels.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, rss, start = count_private_bytes(), read_status("VmRSS"), time.perf_counter()
    loader = make_loader(folder / name, order=order, os_cache=os_cache)
    made = time.perf_counter()
    next(batches := iter(loader))
    started, count = time.perf_counter(), len(loader.indices)
    peak = (read_status("VmHWM") - rss) / count
    memory = {"bytes a sample": (count_private_bytes() - before) / count, "at the peak": peak}
    batches.close()
    return memory | {"s to make": made - start, "s to a batch": started - made}


def measure_cold(folder):
    path = folder / "photos.beton"
    next(iter(make_loader(folder / "few_photos.beton")))
    with open(path) as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    loader = make_loader(path, indices=range(0, 8192, 16))
    needed = int(loader.reader.alloc_table["size"][::16].sum())

    def read_counters():
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_majflt
        return np.array([psutil.Process().io_counters().read_bytes, faults])

    before = read_counters()
    sum(1 for _ in loader)
    read, faults = read_counters() - before
    return {"bytes read / needed": read / needed, "blocking faults an image": faults / 512}


def measure_huge(folder, in_python):
    import torchvision.transforms as T

    def load(name):
        steps = [T.RandomResizedCrop(32)]
        loader = make_loader(folder / name, steps, 8, compile=not in_python)
        sum(1 for _ in range(2) for _ in loader)
        return loader

    kept = [load("few_photos.beton")]
    before = count_private_bytes()
    kept.append(load("huge.beton"))
    return {"MB kept": (count_private_bytes() - before) / 1e6}


def time_start(loader):
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        next(iter(loader))
        seconds.append(time.perf_counter() - start)
    return {"s to each epoch's first batch": statistics.median(seconds[1:])}


class Backgrounds:
    def __init__(self):
        self.images = np.ones((2000, 500, 500), np.uint8)

    def __call__(self, image):
        return np.asarray(image.resize((32, 32))) + self.images[0, :32, :32, None]


def measure_holder(folder):
    loader = make_loader(folder / "few_photos.beton", [Backgrounds()], 8)
    return time_start(loader) | {"MB in all": count_private_bytes() / 1e6}


class DataModule:
    def __init__(self, path):
        self.loader = make_loader(path, [self.shrink], 8)

    def shrink(self, image):
        return image.resize((32, 32))


def measure_owner(folder):
    figures = time_start((module := DataModule(folder / "photos.beton")).loader)
    peak = read_status("VmHWM") / 1e6
    in_workers = "main process" not in module.loader.explain().steps[1].reason
    return figures | {"peak MB": peak, "runs in workers": in_workers}


def write_datasets(folder, photos, counts):
    from benchmarks.photos import read_photos, write_dataset
    from ffcv_bridge import write

    images = read_photos(photos)
    write_dataset(folder / "photos.beton", images, 8192)
    write_dataset(folder / "few_photos.beton", images, 64)
    Image.MAX_IMAGE_PIXELS = None
    huge = Image.fromarray(images[0]).resize((12_000, 9_000))
    samples = [huge, huge, *(images[n % len(images)] for n in range(62))]
    write(samples, folder / "huge.beton", quality=90)
    for name, count in {"few": 1000, **{str(count): count for count in counts}}.items():
        write_many(folder / f"{name}.beton", count)


def list_cases(counts):
    for count in counts:
        for order, os_cache in (("RANDOM", True), ("QUASI_RANDOM", True), ("SEQUENTIAL", False)):
            title = f"{count:,} samples, {order}, os_cache={os_cache}"
            yield title, ["measure_many", f"{count}.beton", order, os_cache]
    yield "a sixteenth of the photos, on a cold page cache", ["measure_cold"]
    yield "two photos of 108 megapixels", ["measure_huge", False]
    yield "the same, compile=False", ["measure_huge", True]
    yield "a transform that holds 500 MB", ["measure_holder"]
    yield "a method of the loader's owner", ["measure_owner"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder; by default scikit-image's photos")
    parser.add_argument("--samples", type=int, nargs="*", default=[1_300_000, 13_000_000])
    parser.add_argument("--before", type=Path, help="another checkout, with its extension built")
    options = parser.parse_args()
    checkouts = {"now": Path(__file__).parents[1], "before": options.before}
    with tempfile.TemporaryDirectory(dir=".") as folder:  # /tmp may be in memory.
        write_datasets(Path(folder), options.photos, options.samples)
        for title, case in list_cases(options.samples):
            for name, checkout in filter(lambda pair: pair[1], checkouts.items()):
                command = [sys.executable, "-P", __file__, "--measure", folder, json.dumps(case)]
                environment = {**os.environ, "PYTHONPATH": str(checkout)}
                figures = json.loads(subprocess.check_output(command, env=environment))
                shown = "; ".join(f"{value:,.2f} {unit}" for unit, value in figures.items())
                print(f"{title} ({name}): {shown}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        function, *arguments = json.loads(sys.argv[3])
        print(json.dumps(globals()[function](Path(sys.argv[2]), *arguments)))
    else:
        main()
