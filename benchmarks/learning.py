"""Trains a small network with the `cifar` recipe, from our loader and from a DataLoader.

The archive holds 32-pixel images as `train/class/file` and `test/class/file`.
"""

import argparse
import tarfile
import tempfile
from pathlib import Path, PurePosixPath

import numpy as np
import torch
import torchvision.transforms as T
from ffcv.loader import OrderOption
from PIL import Image
from torch import nn

from benchmarks.photos import StoredPhotos, write_dataset
from benchmarks.recipes import MEAN, STD, cifar
from ffcv_bridge import Loader

BATCH_SIZE = 100


def read_split(archive, split):
    """Return the images, and their classes."""
    with tarfile.open(archive) as tar:
        members = [it for it in tar if it.isfile() and PurePosixPath(it.name).parts[-3] == split]
        images = [np.array(Image.open(tar.extractfile(it)).convert("RGB")) for it in members]
    names = [PurePosixPath(member.name).parent.name for member in members]
    return images, torch.from_numpy(np.unique(names, return_inverse=True)[1])


def make_network():
    layers = []
    for before, after in ((3, 16), (16, 32), (32, 64)):
        convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
        layers += [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, 10))


def train(loader, epochs):
    network = make_network().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, epochs * len(loader))
    for _ in range(epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images), labels.flatten()).backward()
            optimizer.step()
            schedule.step()
    return network.eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    (images, classes), (tests, targets) = (
        read_split(options.archive, it) for it in ("train", "test")
    )

    with tempfile.TemporaryDirectory() as folder:
        path, labels = Path(folder, "train.beton"), classes.tolist()
        write_dataset(path, images, len(images), "raw", labels)
        tests = T.Normalize(MEAN, STD)(torch.stack([T.ToTensor()(image) for image in tests]))
        ours = {"order": OrderOption.RANDOM, "pipelines": {"image": [cifar()]}}
        makers = {
            "DataLoader": lambda _: torch.utils.data.DataLoader(
                StoredPhotos(path, cifar(), labels), BATCH_SIZE, shuffle=True, drop_last=True
            ),
            "ffcv_bridge": lambda seed: Loader(path, BATCH_SIZE, seed=seed, **ours),
        }
        print("| Loader | Test accuracy for each seed, % | Mean |\n|---|---|---|")
        for name, make in makers.items():
            scores = []
            for seed in range(options.seeds):
                torch.manual_seed(seed)
                network = train(make(seed), options.epochs)
                with torch.no_grad():
                    scores.append(100 * (network(tests).argmax(1) == targets).float().mean().item())
            listed = ", ".join(f"{score:.2f}" for score in scores)
            print(f"| {name} | {listed} | {np.mean(scores):.2f} |", flush=True)


if __name__ == "__main__":
    main()
