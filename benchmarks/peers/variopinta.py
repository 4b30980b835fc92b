"""The `basic` recipe in variopinta, compiled, on threads.

It has no loader, and is not charged for one: its images are dropped, not collated.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import variopinta as vp

from benchmarks.photos import list_contents
from benchmarks.recipes import MEAN, STD


class Loader:
    def __init__(self, path, batch_size, workers):
        self._jpegs, self._batch_size = list_contents(path), batch_size
        self._pool = ThreadPoolExecutor(workers)
        self._image = vp.Image(
            vp.Encoded(), name="image", output_specs=vp.ReturnTensor(name="out"), decode_mode="rgb"
        )
        steps = [
            vp.RandomResizedCrop(224, 224, antialias=True),
            vp.HorizontalFlip(p=0.5),
            vp.Normalize(mean=MEAN, std=STD),
        ]
        self._pipeline = vp.Pipeline(steps, targets=self._image).compile()

    def __iter__(self):
        order = np.random.permutation(len(self._jpegs))
        batches = order[: len(order) // self._batch_size * self._batch_size]
        return self._pool.map(self._transform, batches.reshape(-1, self._batch_size).tolist())

    def _transform(self, indices):
        for index in indices:
            self._pipeline(image=self._image.bind(self._jpegs[index]), key=index)
        return (indices,)
