"""The loaders that are compared. Run as a module, it times one of them on request from stdin.

Each loader runs in its own process, isolated from the others' imports, threads and settings.
"""

import importlib.util
import json
import os
import select
import subprocess
import sys
import threading
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

from benchmarks.annotated import FIELDS, make_annotated_loader
from benchmarks.photos import StoredPhotos, hide_index, make_data_loader
from benchmarks.recipes import RECIPES
from benchmarks.training import Trainer, make_resident_batches, move_normalizing_to_gpu

OURS, DATA_LOADER, STOCK = "ffcv_bridge", "DataLoader", "FFCV's operations"
FIRST_EPOCH, UNCOMPILED = "ffcv_bridge, first epoch", "ffcv_bridge, compile=False"
OURS_ON_STOCK, WRAPPER = "FFCV's operations in ffcv_bridge", "FFCV with a wrapper"
DECODING, NO_INDEX = "FFCV's decoding alone", "ffcv_bridge, no index"
PLAIN, COMPILE = "ffcv_bridge, library steps only", "DataLoader with compile()"
DATASET, NO_LOADER = "DataLoader with Dataset", "batches already on the GPU"
UNMIXED, BEFORE = "ffcv_bridge, no mixing", ", before"
# The module that each needs. Its last name is that of ours in `benchmarks.peers`.
PEERS = {"DALI on the CPU": "nvidia.dali", "variopinta": "variopinta", "TurboLoader": "turboloader"}
NAMES = [OURS, FIRST_EPOCH, NO_INDEX, UNCOMPILED, DATA_LOADER, STOCK, OURS_ON_STOCK, WRAPPER]
NAMES += [DECODING, *PEERS, PLAIN, COMPILE, DATASET, NO_LOADER, UNMIXED]


def is_installed(module):
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent package is missing.
        return False


def can_run(name, recipe, trains=False):
    if name == NO_LOADER or (trains and name not in (OURS, DATA_LOADER, STOCK, OURS_ON_STOCK)):
        return trains and name == NO_LOADER
    if name in PEERS:
        return recipe == "basic" and is_installed(PEERS[name])
    if name == UNMIXED or RECIPES[recipe].build_mixer:
        return name in (OURS, UNMIXED, DATA_LOADER) and bool(RECIPES[recipe].build_mixer)
    if RECIPES[recipe].targets:
        return name in (OURS, UNCOMPILED, DATA_LOADER)
    if name == PLAIN:
        return RECIPES[recipe].build_plain is not None
    if name == WRAPPER:
        return not (RECIPES[recipe].build_plain or isinstance(RECIPES[recipe].build(), list))
    if name in (STOCK, OURS_ON_STOCK):
        return RECIPES[recipe].build_in_ffcv is not None
    return not (name in (DECODING, FIRST_EPOCH, NO_INDEX) and RECIPES[recipe].small)


def make_callable(transform):
    """Return a callable that applies the recipe to a PIL image, as a Dataset's author would."""
    if isinstance(transform, list):
        return lambda image: [view(image) for view in transform]
    if type(transform).__module__.startswith("albumentations"):
        return lambda image: transform(image=np.asarray(image))["image"]
    return transform


def collate_and_mix(mixer, samples):
    return mixer(*torch.utils.data.default_collate(samples))


def wrap_by_hand(recipe):
    """Wrap a recipe as FFCV's users do. Photos are cropped first, as FFCV needs a fixed size."""
    from ffcv.fields.decoders import CenterCropRGBImageDecoder, SimpleRGBImageDecoder
    from ffcv.pipeline.allocation_query import AllocationQuery
    from ffcv.pipeline.operation import Operation

    transform, side = make_callable(recipe.build()), 32 if recipe.small else 256
    example = torch.as_tensor(transform(Image.new("RGB", (side, side))))

    class Wrapper(Operation):
        def declare_state_and_memory(self, state):
            result = {"shape": tuple(example.shape), "dtype": example.dtype}
            return replace(state, jit_mode=False, **result), AllocationQuery(**result)

        def generate_code(self):
            def apply(images, out):
                for row, image in enumerate(images):
                    out[row] = torch.as_tensor(transform(Image.fromarray(image)))
                return out

            return apply

    decoder = SimpleRGBImageDecoder() if recipe.small else CenterCropRGBImageDecoder((256, 256), 1)
    return [decoder, Wrapper()]


def prepare(name, recipe, path, workers, batch_size=None, trains=False):
    """Do the imports, and return a function that makes the loader."""
    is_large = recipe.is_ragged or recipe.is_whole
    batch_size = batch_size or (500 if recipe.small else 8 if is_large else 64)
    if name == NO_LOADER:
        return lambda: make_resident_batches(len(np.load(path.with_suffix(".npy"))), batch_size)
    transform = recipe.build_plain() if name == PLAIN else recipe.build()
    load = partial(make_data_loader, batch_size=batch_size, workers=workers, pins=trains)
    if name == COMPILE:
        from ffcv_bridge import compile

        return lambda: load(StoredPhotos(path, compile(make_callable(transform))))
    if name == DATASET:
        from ffcv_bridge import Dataset

        return lambda: load(Dataset(path, make_callable(transform)))
    if name == DATA_LOADER and recipe.targets:
        return lambda: make_annotated_loader(path, transform, recipe, batch_size, workers)
    if name == DATA_LOADER and recipe.build_mixer:
        collate = partial(collate_and_mix, recipe.build_mixer())
        return lambda: load(StoredPhotos(path, transform), collate=collate)
    if name == DATA_LOADER:
        return lambda: load(StoredPhotos(path, make_callable(transform)))
    if name in PEERS:
        peer = importlib.import_module(f"benchmarks.peers.{PEERS[name].split('.')[-1]}")
        return lambda: peer.Loader(path, batch_size, workers)
    if name == NO_INDEX:
        path = hide_index(path)

    import ffcv
    from ffcv.fields.decoders import CenterCropRGBImageDecoder, IntDecoder
    from ffcv.transforms import Squeeze, ToDevice, ToTensor

    from ffcv_bridge import Decode, Joint, Loader, Views, wrap

    if name in (STOCK, OURS_ON_STOCK):
        steps = recipe.build_in_ffcv()
    elif name == DECODING:  # This decodes the whole image, but resizes only a few pixels.
        steps = [CenterCropRGBImageDecoder((2, 2), 0.04)]
    elif isinstance(transform, list):
        steps = [Views(*transform)]
    else:
        steps = wrap_by_hand(recipe) if name == WRAPPER else [transform]
    pipelines = {"image": steps, "label": [IntDecoder(), ToTensor(), Squeeze()]}
    if name == OURS and recipe.build_mixer:
        mix = Joint(recipe.build_mixer())
        pipelines = {"image": [*steps, mix.image], "label": [mix.labels]}
    if trains:
        upload = ToDevice(torch.device("cuda:0"))
        is_in_ffcv = name in (STOCK, OURS_ON_STOCK)
        pipelines["image"] = move_normalizing_to_gpu(steps) if is_in_ffcv else [*steps, upload]
        pipelines["label"].append(ToDevice(upload.device))
    if recipe.targets:
        joint, pipelines = Joint(transform), dict.fromkeys(FIELDS)
        for field in ("image", *recipe.targets):
            pipelines[field] = [Decode()] * (field == "mask") + [getattr(joint, field)]
        if recipe.is_whole:
            pipelines[recipe.targets[0]] = [joint.target]
        pipelines["image"] += [wrap(list, input="list")] * recipe.is_ragged
    options = {"order": ffcv.loader.OrderOption.RANDOM, "pipelines": pipelines}
    if name == UNCOMPILED:
        options["compile"] = False
    cls = ffcv.Loader if name in (STOCK, WRAPPER, DECODING) else Loader
    return lambda: cls(str(path), batch_size, workers, **options)


def time_epoch(loader, consume):
    """Return images per second."""
    start = time.perf_counter()
    return sum(len(batch[-1]) for batch in consume(loader)) / (time.perf_counter() - start)


def forget_checks(field):
    """Make the next epoch check each sample for damage, as the first one does."""
    field.unverified[:] = True
    field.index._is_checked[:] = False


def exit_with_error(arguments):
    """Stock FFCV would wait for ever for a thread that has raised."""
    threading.__excepthook__(arguments)
    os._exit(1)


def serve(name, recipe, path, workers, options="{}"):
    threading.excepthook = exit_with_error
    options = json.loads(options)
    make = prepare(name, RECIPES[recipe], Path(path), int(workers), **options)
    consume = Trainer().follow if options.get("trains") else iter
    start = time.perf_counter()
    loader = make()
    batches = consume(loader)
    next(batches)
    seconds = time.perf_counter() - start
    for _ in batches:
        pass
    print(json.dumps(seconds), flush=True)
    for breaks in sys.stdin:
        for _ in range(int(breaks)):
            next(iter(loader))
        if name == FIRST_EPOCH:
            forget_checks(loader._storage.fields["image"])
        print(json.dumps(time_epoch(loader, consume)), flush=True)


class Contender:
    """A loader in another process. Entering it waits for an epoch of warming up."""

    def __init__(self, name, recipe, path, workers, environment=None, before=None, **options):
        """A name that ends in BEFORE runs in the checkout `before`. `options` go to `prepare`."""
        name, folder = name.removesuffix(BEFORE), before if name.endswith(BEFORE) else None
        command = [sys.executable, "-m", "benchmarks.contenders", name, recipe, path, str(workers)]
        command += [json.dumps(options)] if any(options.values()) else []
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, text=True, env=environment, cwd=folder, **pipes)

    def time_epoch(self, meanwhile=None, breaks=0):
        """Return images per second for an epoch, after abandoning `breaks` epochs at batch one."""
        print(breaks, file=self._process.stdin, flush=True)
        while meanwhile is not None:
            meanwhile()
            if select.select([self._process.stdout], [], [], 0.05)[0]:
                break
        return self._read_reply()

    def measure_megabytes(self):
        """Return the PSS summed over the contender's processes, without the mapped dataset."""
        root = psutil.Process(self._process.pid)
        maps = [each for it in (root, *root.children(recursive=True)) for each in it.memory_maps()]
        return sum(each.pss for each in maps if not each.path.endswith(".beton")) / 1e6

    def _read_reply(self):
        return json.loads(self._process.stdout.readline())

    def __enter__(self):
        self.seconds_to_first_batch = self._read_reply()
        return self

    def __exit__(self, *_):
        self._process.stdin.close()
        self._process.wait()


if __name__ == "__main__":
    serve(*sys.argv[1:])
