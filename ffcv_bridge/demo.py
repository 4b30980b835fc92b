"""`ffcv-bridge demo`: from photos to batches, beside a DataLoader that does the same work."""

import contextlib
import importlib.util
import io
import os
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from ffcv_bridge.runtime.threads import count_cores

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BATCH_SIZE, HOLE, LONGEST_SIDE, QUALITY = 32, 48, 500, 90

_SAMPLES = 1024  # Fewer photos than this are repeated.
_BUNDLED = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "motorcycle_left.png",
    "retina.jpg",
    "rocket.jpg",
)


class DemoError(Exception):
    """The user can mend this, and the message says how."""


def read_photos(folder: Path | None) -> list[np.ndarray]:
    """Return some RGB photos from `folder` and below, or else those of scikit-image."""
    if folder is None:
        import skimage.data

        paths = [Path(skimage.data.__file__).with_name(name) for name in _BUNDLED]
    else:
        paths = sorted(folder.rglob("*"))
    photos: list[np.ndarray] = []
    for path in filter(Path.is_file, paths):
        with (
            contextlib.suppress(OSError, ValueError, Image.DecompressionBombError),
            Image.open(path) as image,
        ):
            image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
            photos.append(np.array((ImageOps.exif_transpose(image) or image).convert("RGB")))
        if len(photos) == _SAMPLES:
            break
    if not photos:
        raise DemoError(f"There is no image in {folder}. Name another folder, or none at all.")
    return photos


def write_dataset(path: Path, images: Sequence[np.ndarray], count: int, mode: str = "jpg") -> None:
    """Store `count` samples, going round `images`, and beside them where each image lies."""
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter

    from ffcv_bridge.dataset.storage import Storage

    fields = {"image": RGBImageField(mode, jpeg_quality=QUALITY), "label": IntField()}
    samples = [(images[index % len(images)], index) for index in range(count)]
    DatasetWriter(str(path), fields, num_workers=1).from_indexed_dataset(samples)
    stored = Storage(str(path), {}, os_cache=True).fields["image"]
    columns = stored.extents.pointers, stored.extents.sizes, stored.metadata["height"]
    np.save(path.with_suffix(".npy"), np.stack([*columns, stored.metadata["mode"]], axis=1))


class StoredPhotos(torch.utils.data.Dataset[Any]):
    """The very bytes that `write_dataset` stored, for a DataLoader."""

    def __init__(self, path: Path, transform: Any) -> None:
        self._file = memoryview(np.memmap(path, mode="r"))  # type: ignore[arg-type]
        self._places = np.load(path.with_suffix(".npy"))
        self._transform = transform

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        pointer, size, height, is_raw = self._places[index].tolist()
        content = self._file[pointer : pointer + size]
        if is_raw:
            image = Image.frombytes("RGB", (size // height // 3, height), content)
        else:
            image = Image.open(io.BytesIO(content)).convert("RGB")
        return self._transform(image), index


def make_data_loader(path: Path, transform: Any, batch_size: int, workers: int) -> Any:
    return torch.utils.data.DataLoader(
        StoredPhotos(path, transform),
        batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        persistent_workers=True,
        worker_init_fn=limit_opencv,
    )


def limit_opencv(_: int) -> None:
    """Its threads would compete with the other workers, and slow the DataLoader down."""
    if opencv := sys.modules.get("cv2"):
        opencv.setNumThreads(0)


def time_epoch(loader: Iterable[Any]) -> float:
    """Return images per second."""
    start = time.perf_counter()
    return sum(len(batch[-1]) for batch in loader) / (time.perf_counter() - start)


def run_demo(folder: Path | None, picture: Path, seconds: float) -> None:
    needed = ["albumentations", "torchvision", *(["skimage"] if folder is None else [])]
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise DemoError(f'The demo needs {", ".join(missing)}. Run: pip install ".[demo]"')
    if not picture.parent.is_dir() or picture.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise DemoError(f"Cannot save to {picture}. Name a .png or .jpg in a folder that exists.")
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # Or importing it goes online.
    photos = read_photos(folder)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "photos.beton")
        print(f"Writing {len(photos)} photos as {_SAMPLES} samples...", flush=True)
        write_dataset(path, photos, _SAMPLES)
        batch = _compare(path, seconds)
    _save_picture(batch, picture)
    print(f"Saved a picture of a batch to {picture}")


def _compare(path: Path, seconds: float) -> torch.Tensor:
    """Print the plan and the rates, and return a batch."""
    import albumentations as A
    import torchvision.transforms as T
    from ffcv.loader import OrderOption
    from ffcv.transforms import Cutout

    from ffcv_bridge import Loader

    crop = T.Compose([T.RandomResizedCrop(224, scale=(0.2, 1)), T.RandomHorizontalFlip()])
    brighten, finish = (
        A.RandomBrightnessContrast(),
        T.Compose([T.ToTensor(), T.Normalize(MEAN, STD)]),
    )

    def sometimes_posterize(image: Image.Image) -> Image.Image:
        return ImageOps.posterize(image, 2) if np.random.rand() < 0.2 else image

    def glue_by_hand(image: Image.Image) -> torch.Tensor:
        array = brighten(image=np.array(sometimes_posterize(crop(image))))["image"]
        top, left = np.random.randint(224 - HOLE + 1, size=2)
        array[top : top + HOLE, left : left + HOLE] = 0
        return finish(array)

    workers = min(count_cores(), 8)
    theirs = make_data_loader(path, glue_by_hand, BATCH_SIZE, workers)
    time_epoch(theirs)  # It forks, so it starts before we have threads.
    print("Planning. The first time, this compiles the kernels...\n", flush=True)
    pipelines = {"image": [crop, sometimes_posterize, brighten, Cutout(HOLE), finish]}
    with Loader(path, BATCH_SIZE, workers, order=OrderOption.RANDOM, pipelines=pipelines) as ours:
        print(ours.explain(), flush=True)
        time_epoch(ours)
        rates: list[tuple[float, float]] = []
        deadline = time.monotonic() + 2 * seconds
        while not rates or time.monotonic() < deadline:
            rates.append((time_epoch(ours), time_epoch(theirs)))
        our_rate, their_rate = np.median(rates, axis=0)
        print(f"\nImages per second, with {workers} workers each:")
        print(f"  ffcv_bridge  {our_rate:7,.0f}  ({our_rate / their_rate:.1f}x)")
        print(f"  DataLoader   {their_rate:7,.0f}\n")
        return next(iter(ours))[0]


def _save_picture(batch: torch.Tensor, picture: Path) -> None:
    from torchvision.utils import save_image

    mean, std = (torch.tensor(each).view(3, 1, 1) for each in (MEAN, STD))
    save_image(batch * std + mean, picture, nrow=8, pad_value=1)
