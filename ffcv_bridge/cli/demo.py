"""`ffcv-bridge demo`: `write`, `bench` and `preview`, with the libraries that are installed."""

import importlib.util
import random
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageOps

from ffcv_bridge.beton.writing.sources.files import check_folder, walk_images
from ffcv_bridge.beton.writing.write import write
from ffcv_bridge.cli.bench import run_bench
from ffcv_bridge.cli.diagnostics.picture import check_picture
from ffcv_bridge.cli.preview import run_preview
from ffcv_bridge.ffcv_compat import HAS_FFCV
from ffcv_bridge.utils.cores import count_cores

_MAX_PHOTOS = 512
_LONGEST_SIDE = 500
_BUNDLED = (
    *("astronaut.png", "chelsea.png", "coffee.png", "hubble_deep_field.jpg"),
    *("ihc.png", "motorcycle_left.png", "retina.jpg", "rocket.jpg"),
)


def _has(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def list_photos(folder: Path | None) -> list[Path | Image.Image]:
    """Return some files from `folder`, or else scikit-image's photos, or else fractals."""
    if folder is not None:
        check_folder(folder, "Pass one with photos.")
        if not (photos := list(walk_images(folder))):
            raise ValueError(f"There is no image in {folder}. Pass a folder with photos.")
        return [*photos[:: -(-len(photos) // _MAX_PHOTOS)]]
    if _has("skimage"):
        import skimage.data

        return [Path(skimage.data.__file__).with_name(name) for name in _BUNDLED]
    regions = [(-2 + n / 5, -1 + n / 9, 0.6 - n / 9, 1 - n / 9) for n in range(8)]
    fractals = (Image.effect_mandelbrot((500, 375), region, 40) for region in regions)
    return [ImageOps.colorize(fractal, "navy", "white", "orange") for fractal in fractals]


def run_demo(folder: Path | None, picture: Path, seconds: float) -> None:
    check_picture(picture)
    photos = list_photos(folder)
    pipelines = {"image": _list_steps(), "label": None}
    if not (_has("torchvision") and _has("albumentations")):
        print("This shows little without torchvision and albumentations. Install the demo extra.")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "photos.beton")
        print(f"Writing {len(photos)} photos...", flush=True)
        write(photos, path, max_side=_LONGEST_SIDE, quality=90, to_rgb=True, on_error="skip")
        run_bench(path, pipelines, 32, min(count_cores(), 8), seconds)
        run_preview(path, pipelines, picture, rows=4, draws=6, seed=0)


def _list_steps() -> list[object]:
    def posterize(image: Image.Image) -> Image.Image:
        return ImageOps.posterize(image, 2) if random.random() < 0.2 else image

    def fit(image: Image.Image) -> Image.Image:
        return ImageOps.fit(image, (224, 224), centering=(random.random(), random.random()))

    operations = []
    if HAS_FFCV:
        operations.append(sys.modules["ffcv.transforms"].Cutout(48))
    if not _has("torchvision"):
        return [fit, posterize, *operations]
    import torchvision.transforms as T

    steps = [T.RandomResizedCrop(224, scale=(0.2, 1)), T.ColorJitter(0.4, 0.4, 0.4), posterize]
    if _has("albumentations"):
        import albumentations as A

        steps.append(A.Rotate(15))
    normalize = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    return [*steps, *operations, T.ToTensor(), normalize]
