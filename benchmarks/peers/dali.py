"""The `basic` recipe in NVIDIA DALI, on the CPU."""

import numpy as np
import torch
from nvidia.dali import fn, pipeline_def, types

from benchmarks.recipes import MEAN, STD


@pipeline_def(device_id=None)
def basic(source):
    jpegs, labels = fn.external_source(source, num_outputs=2)
    crops = fn.decoders.image_random_crop(jpegs, random_area=[0.08, 1], output_type=types.RGB)
    images = fn.crop_mirror_normalize(
        fn.resize(crops, size=[224, 224]),
        mean=[255 * each for each in MEAN],
        std=[255 * each for each in STD],
        mirror=fn.random.coin_flip(),
    )
    return images, labels


class Loader:
    def __init__(self, path, batch_size, workers):
        file, extents = np.asarray(np.memmap(path, mode="r")), np.load(path.with_suffix(".npy"))
        self._batches = len(extents) // batch_size

        def read_for_ever():
            while True:
                order = np.random.permutation(len(extents))[: self._batches * batch_size]
                for batch in order.reshape(-1, batch_size):
                    yield [file[at : at + size] for at, size, *_ in extents[batch].tolist()], batch

        self._pipeline = basic(read_for_ever, batch_size=batch_size, num_threads=workers)

    def __iter__(self):
        for _ in range(self._batches):
            yield tuple(torch.from_dlpack(each.as_tensor()) for each in self._pipeline.run())
