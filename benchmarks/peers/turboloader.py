"""The `basic` recipe on TurboLoader's fused path. It uses every core, whatever `workers` is."""

import io
import tarfile

import torch
import turboloader

from benchmarks.photos import list_contents


class Loader:
    def __init__(self, path, batch_size, workers):
        with tarfile.open(archive := path.with_suffix(f".{workers}.tar"), "w") as tar:
            for index, content in enumerate(list_contents(path)):
                member = tarfile.TarInfo(f"{index:08}.jpg")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
        self._epoch = 0
        self._loader = turboloader.DataLoader(
            str(archive),
            batch_size,
            workers,
            shuffle=True,
            drop_last=True,
            transform=turboloader.ImageNetNormalize(),
            image_size=224,
            output_format="pytorch",
            train_aug=True,
            antialias=True,
        )

    def __iter__(self):
        self._epoch += 1
        self._loader.set_epoch(self._epoch)
        for images, metadata in self._loader:
            yield torch.from_numpy(images), metadata["indices"]
