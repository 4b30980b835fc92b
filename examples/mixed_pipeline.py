"""Four libraries, a plain function and FFCV's operations in one pipeline.

Run it as `python examples/mixed_pipeline.py`. It writes a small dataset first.
"""

import tempfile
from pathlib import Path

import albumentations as A
import kornia.augmentation as K
import skimage.data
import torchvision.transforms as T
from ffcv import DatasetWriter
from ffcv.fields import IntField, RGBImageField
from ffcv.fields.decoders import IntDecoder
from ffcv.loader import OrderOption
from ffcv.transforms import Cutout, Squeeze, ToTensor
from PIL import ImageOps
from timm.data import rand_augment_transform

from ffcv_bridge import Loader


def stretch_contrast(image):
    return ImageOps.autocontrast(image, cutoff=1)


pipelines = {
    "image": [  # With no decoder, images arrive at their stored size.
        T.RandomResizedCrop(128),
        stretch_contrast,
        rand_augment_transform("rand-m5", {}),
        A.HorizontalFlip(),
        K.RandomPlanckianJitter(),
        Cutout(16),
        T.ToTensor(),
        T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ],
    "label": [IntDecoder(), ToTensor(), Squeeze()],
}

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "photos.beton")
    photos = [skimage.data.astronaut(), skimage.data.chelsea(), skimage.data.coffee()]
    writer = DatasetWriter(str(path), {"image": RGBImageField("jpg"), "label": IntField()})
    writer.from_indexed_dataset([(photos[i % 3], i % 3) for i in range(48)])

    with Loader(path, 16, order=OrderOption.RANDOM, seed=0, pipelines=pipelines) as loader:
        print(loader.explain())
        for images, labels in loader:
            print(tuple(images.shape), images.dtype, labels.tolist())
