"""Toy data as people have it on disk, for the examples whose names start with `from_`.

It writes images, masks, a CSV table, COCO annotations and tar shards to the folder `files`.
"""

import csv
import json
import tarfile
from pathlib import Path

import numpy as np
import toy
from PIL import Image

NAMES = "red", "green", "blue"

root, random = Path("files"), np.random.default_rng(0)
for name in ("images", "masks", "captions"):
    (root / name).mkdir(parents=True, exist_ok=True)
rows, coco = [("image", "label")], {"images": [], "annotations": []}
coco["categories"] = [{"id": label + 1, "name": name} for label, name in enumerate(NAMES)]
for number in range(toy.SAMPLES):
    label = int(random.integers(3))
    image, mask, boxes, _ = toy.draw(random, [label] * (1 + number % 2))
    Image.fromarray(image).save(root / f"images/{number:03}.jpg", quality=90)
    Image.fromarray(mask).save(root / f"masks/{number:03}.png")
    (root / f"captions/{number:03}.txt").write_text(f"a photo of something {NAMES[label]}")
    rows.append((f"images/{number:03}.jpg", NAMES[label]))
    coco["images"].append({"id": number, "file_name": f"{number:03}.jpg"})
    for left, top, right, bottom in boxes:
        note = {"id": len(coco["annotations"]), "image_id": number, "category_id": label + 1}
        note["bbox"] = [left, top, right - left, bottom - top]
        note["segmentation"] = [[left, top, right, top, right, bottom, left, bottom]]
        coco["annotations"].append(note)

with open(root / "labels.csv", "w", newline="") as file:
    csv.writer(file).writerows(rows)
(root / "instances.json").write_text(json.dumps(coco))
for shard, numbers in enumerate(np.array_split(range(toy.SAMPLES), 2)):
    with tarfile.open(root / f"shard-{shard}.tar", "w") as tar:
        for number in numbers:
            tar.add(root / f"images/{number:03}.jpg", f"{number:03}.jpg")
            tar.add(root / f"captions/{number:03}.txt", f"{number:03}.txt")
