"""Toy data and a tiny network for the examples.

Run this script first: it writes four datasets to the current folder. Each image shows up to three
rectangles, and a rectangle's colour gives its class.
"""

import numpy as np
from PIL import Image
from torch import nn

from ffcv_bridge import write

COLOURS = np.array([(220, 40, 40), (40, 220, 40), (40, 40, 220)])
SAMPLES = 512


def make_features():
    """Return a backbone with 16 output channels and a stride of 4."""
    first, second = nn.Conv2d(3, 16, 3, 2, 1), nn.Conv2d(16, 16, 3, 2, 1)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())


def make_classifier(outputs=3):
    return nn.Sequential(
        make_features(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(16, outputs)
    )


def learn(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def report(epoch, losses):
    print(f"epoch {epoch}: {len(losses)} batches, loss {np.mean(losses):.4f}\n", end="", flush=True)


def draw(random, labels):
    """Return an image with a rectangle for each label, and its mask, boxes and labels."""
    height, width = random.integers(64, 97, 2)
    image, mask = random.integers(60, 120, (height, width, 3)), np.zeros((height, width), np.uint8)
    boxes = []
    for label in labels:
        left, top = random.integers(0, 32, 2).tolist()
        right, bottom = (random.integers(16, 32, 2) + np.array([left, top])).tolist()
        image[top:bottom, left:right], mask[top:bottom, left:right] = COLOURS[label], label + 1
        boxes.append([left, top, right, bottom])
    return image.astype(np.uint8), mask, boxes, labels


def _write(path, names, samples):
    records = [dict(zip(names, sample, strict=True)) for sample in samples]
    write(records, path, quality=90 if "image" in names else None)


if __name__ == "__main__":
    random = np.random.default_rng(0)
    singles = [draw(random, [label]) for label in random.choice(3, SAMPLES, p=[0.6, 0.3, 0.1])]
    scenes = [draw(random, random.integers(0, 3, n % 4).tolist()) for n in range(SAMPLES)]
    _write("classes.beton", ["image", "label"], [(s[0], s[3][0]) for s in singles])
    _write("masks.beton", ["image", "mask"], [(s[0], Image.fromarray(s[1])) for s in scenes])
    _write("boxes.beton", ["image", "boxes", "labels"], [(s[0], *s[2:]) for s in scenes])
    scans = [(Image.fromarray(s[1].astype(np.uint16) * 21845), s[3][0]) for s in singles]
    _write("scans.beton", ["scan", "label"], scans)
