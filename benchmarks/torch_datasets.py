"""The benchmarked torch Datasets, each in the manner of a kind of published training code.

Each function in `CASES` takes the folder that `make_files` filled. It returns a Dataset, and the
`DataLoader` arguments that go with it.
"""

import io
import random
import tarfile
from itertools import cycle, islice

import cv2
import numpy as np
import torch
import torchvision.transforms as T
import torchvision.transforms.functional as TF
from PIL import Image, ImageOps
from torch.utils.data import (
    Dataset,
    IterableDataset,
    TensorDataset,
    default_collate,
    get_worker_info,
)
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks import recipes
from benchmarks.photos import QUALITY, StoredPhotos, read_photos, write_dataset


def make_files(folder, photos, count):
    """JPEGs of at most 500 pixels at quality 90, palette masks, PNG copies and two tar shards."""
    for name in ("jpeg/all", "masks", "png"):
        (folder / name).mkdir(parents=True)
    arrays = read_photos(photos)
    write_dataset(folder / "photos.beton", arrays, count)
    for number, image in enumerate(map(Image.fromarray, arrays)):
        mask = image.resize((12, 12)).resize(image.size).quantize(6, dither=Image.Dither.NONE)
        image.save(folder / f"png/{number:06}.png")
        for copy in range(number, count, len(arrays)):
            image.save(folder / f"jpeg/all/{copy:06}.jpg", quality=QUALITY)
            mask.save(folder / f"masks/{copy:06}.png")
    for shard in range(2):
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for path in _list_jpegs(folder)[shard::2]:
                archive.add(path, path.name)


def _list_jpegs(folder):
    return sorted((folder / "jpeg/all").iterdir())


class _Files(Dataset):
    def __init__(self, paths, load):
        self.paths, self.load = paths, load

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.load(self.paths[index])


def image_folder(folder):
    return ImageFolder(folder / "jpeg", recipes.basic()), {"batch_size": 64}


def multi_crop(folder):
    return ImageFolder(folder / "jpeg", recipes.MultiCrop()), {"batch_size": 16}


def hub(folder):
    """Loads eagerly and looks at EXIF, as Hugging Face does. v2 then works on a uint8 tensor."""
    steps = v2.Compose(
        [
            v2.ToImage(),
            v2.RandomResizedCrop(224),
            v2.RandomHorizontalFlip(),
            v2.ColorJitter(0.3, 0.3),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(recipes.MEAN, recipes.STD),
        ]
    )

    def load(path):
        image = Image.open(io.BytesIO(path.read_bytes()))
        image.load()
        if image.getexif().get(274) is not None:
            image = ImageOps.exif_transpose(image)
        return {"pixel_values": steps(image.convert("RGB")), "name": path.stem}

    def collate(rows):
        return {"pixel_values": torch.stack([row["pixel_values"] for row in rows])}

    return _Files(_list_jpegs(folder), load), {"batch_size": 64, "collate_fn": collate}


class _Shards(IterableDataset):
    def __init__(self, paths):
        self.paths, self.transform = paths, recipes.basic()

    def __iter__(self):
        worker, batch = get_worker_info(), []
        for path in self.paths[worker.id :: worker.num_workers] if worker else self.paths:
            with tarfile.open(path, "r|") as archive:
                for member in archive:
                    image = Image.open(io.BytesIO(archive.extractfile(member).read()))
                    batch.append((self.transform(image.convert("RGB")), member.name))
                    if len(batch) == 64:
                        yield default_collate(batch)
                        batch = []


def shards(folder):
    """A stream that is read once, and makes its own batches."""
    return _Shards(sorted(folder.glob("*.tar"))), {"batch_size": None}


def opencv(folder):
    steps = recipes.albu()

    def load(path):
        pixels = cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB)
        return steps(image=pixels)["image"], torch.tensor(1.0)

    return _Files(_list_jpegs(folder), load), {"batch_size": 64}


def detection(folder):
    steps = v2.Compose(
        [
            v2.RandomPhotometricDistort(),
            v2.RandomZoomOut(side_range=(1.0, 2.0)),
            v2.RandomHorizontalFlip(),
            v2.Resize((640, 640)),
            v2.SanitizeBoundingBoxes(),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
        ]
    )

    def load(path):
        image = Image.open(path).convert("RGB")
        corners = torch.linspace(0.1, 0.5, 7)[:, None] + torch.tensor([0, 0, 0.3, 0.3])
        corners = corners * torch.tensor(image.size * 2)
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=image.size[::-1])
        return steps(image, {"boxes": boxes, "labels": torch.arange(7)})

    return _Files(_list_jpegs(folder)[::4], load), {"batch_size": 8, "collate_fn": _unzip}


def _unzip(rows):
    return tuple(zip(*rows, strict=True))


def segmentation(folder):
    """One transform is called on the image and on its mask, from the same generator state."""
    crop = T.Compose([T.RandomCrop(480, pad_if_needed=True), T.RandomHorizontalFlip()])

    def load(path):
        image, mask = Image.open(path).convert("RGB"), Image.open(folder / f"masks/{path.stem}.png")
        side = random.randint(260, 780)
        image, mask = TF.resize(image, side), TF.resize(mask, side, T.InterpolationMode.NEAREST)
        with torch.random.fork_rng(devices=()):
            mask = crop(mask)
        image = TF.convert_image_dtype(TF.pil_to_tensor(crop(image)))
        return TF.normalize(image, recipes.MEAN, recipes.STD), torch.as_tensor(
            np.array(mask)
        ).long()

    return _Files(_list_jpegs(folder)[::4], load), {"batch_size": 16}


def vision_language(folder):
    from transformers import CLIPImageProcessor

    processor = CLIPImageProcessor(size={"shortest_edge": 336}, crop_size=336)

    def load(path):
        image = Image.open(path).convert("RGB")
        side = max(image.size)
        square = Image.new("RGB", (side, side), (122, 116, 104))
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        return processor.preprocess(square, return_tensors="pt")["pixel_values"][0]

    return _Files(_list_jpegs(folder)[::2], load), {"batch_size": 16}


def restoration(folder):
    """A small patch of a PNG photo."""

    def load(path):
        pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)
        top, left = (random.randint(0, length - 48) for length in pixels.shape[:2])
        patch = pixels[top : top + 48, left : left + 48, ::-1].astype(np.float32) / 255
        return torch.from_numpy(patch.transpose(2, 0, 1).copy())

    paths = islice(cycle(sorted((folder / "png").iterdir())), len(_list_jpegs(folder)) // 2)
    return _Files(list(paths), load), {"batch_size": 32}


def mosaic(folder):
    """Four photos for each sample, in OpenCV and NumPy alone."""
    paths = _list_jpegs(folder)[::4]

    def load(path):
        canvas = np.full((1000, 1000, 3), 114, np.uint8)
        for corner, each in enumerate([path, *random.sample(paths, 3)]):
            tile, top, left = cv2.imread(str(each)), corner // 2 * 500, corner % 2 * 500
            canvas[top : top + len(tile), left : left + tile.shape[1]] = tile
        matrix = cv2.getRotationMatrix2D((0, 0), 0, random.uniform(0.5, 1.5))
        return torch.from_numpy(
            cv2.warpAffine(canvas, matrix, (640, 640)).transpose(2, 0, 1).copy()
        )

    return _Files(paths, load), {"batch_size": 16}


def stored(folder):
    """Its compiled form is `ffcv_bridge.Dataset`, on the same bytes."""
    return StoredPhotos(folder / "photos.beton", recipes.basic()), {"batch_size": 64}


def no_images(folder):
    count = 50 * len(_list_jpegs(folder))
    rows = torch.rand(count, 100, generator=torch.Generator().manual_seed(0))
    return TensorDataset(rows, torch.arange(count)), {"batch_size": 256}


def cifar(folder):
    """Small images in one array, as torchvision's CIFAR10 holds them."""
    paths = _list_jpegs(folder)
    images = np.stack([Image.open(path).resize((32, 32)) for path in paths[:256]])
    steps = recipes.cifar()

    def load(index):
        return steps(Image.fromarray(images[index % len(images)])), index % 10

    return _Files(range(10 * len(paths)), load), {"batch_size": 128}


_ALL = (
    *(image_folder, multi_crop, shards, hub, detection, segmentation, vision_language),
    *(opencv, restoration, mosaic, stored, no_images, cifar),
)
CASES = {case.__name__: case for case in _ALL}
