"""The benchmarked pipelines, written as their libraries' users write them for a Dataset."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import albumentations as A
import numpy as np
import torch
import torchvision.transforms as T
import torchvision.transforms.functional as TF
from albumentations.pytorch import ToTensorV2
from PIL import Image, ImageFilter, ImageOps
from timm.data import Mixup, create_transform
from torchvision import tv_tensors
from torchvision.transforms import v2

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Recipe:
    build: Callable  # Returns a transform, or a list with one for each view.
    build_in_ffcv: Callable | None = None  # The closest equivalent in FFCV's own operations.
    small: bool = False  # For 32 px images, stored raw, in batches of 500.
    targets: tuple[str, ...] = ()  # The fields that share the image's draw.
    build_plain: Callable | None = None  # The closest equivalent in library transforms alone.
    is_ragged: bool = False  # Images keep differing sizes, and come in lists of 8.
    build_mixer: Callable | None = None  # Returns a function of a batch's images and labels.
    is_whole: bool = False  # A function of the image and its one target, in batches of 8.


def finish_in_ffcv():
    from ffcv import transforms as F

    normalize = F.NormalizeImage(np.array(MEAN) * 255, np.array(STD) * 255, np.float32)
    return [normalize, F.ToTensor(), F.ToTorchImage()]


def basic():
    steps = [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToTensor()]
    return T.Compose([*steps, T.Normalize(MEAN, STD)])


def basic_in_ffcv():
    from ffcv import transforms as F
    from ffcv.fields.decoders import RandomResizedCropRGBImageDecoder

    decoder = RandomResizedCropRGBImageDecoder((224, 224))
    return [decoder, F.RandomHorizontalFlip(), *finish_in_ffcv()]


def evaluation():
    return create_transform(224, interpolation="bicubic")


def evaluation_in_ffcv():
    from ffcv.fields.decoders import CenterCropRGBImageDecoder

    return [CenterCropRGBImageDecoder((224, 224), 0.875), *finish_in_ffcv()]


def deit():
    policy = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    return create_transform(224, is_training=True, interpolation="bicubic", **policy)


def mixup():
    return Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=1000)


def simclr(size=224, scale=(0.2, 1.0)):
    return v2.Compose(
        [
            v2.RandomResizedCrop(size, scale),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8),
            v2.RandomGrayscale(p=0.2),
            v2.RandomApply([v2.GaussianBlur(9, (0.1, 2.0))], p=0.5),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD),
        ]
    )


def multicrop():
    return [simclr(224, (0.14, 1.0))] * 2 + [simclr(96, (0.05, 0.14))] * 6


def blur_with_pillow(image):
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))


def moco():
    """One view of MoCo v2. Its blur is a function of its own."""
    return T.Compose(
        [
            T.RandomResizedCrop(224, scale=(0.2, 1.0)),
            T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8),
            T.RandomGrayscale(p=0.2),
            T.RandomApply([blur_with_pillow], p=0.5),
            T.RandomHorizontalFlip(),
            T.ToTensor(),
            T.Normalize(MEAN, STD),
        ]
    )


def albu():
    return A.Compose(
        [
            A.RandomResizedCrop((224, 224)),
            A.HorizontalFlip(),
            A.Affine(scale=(0.9, 1.1), rotate=(-15, 15), p=0.5),
            A.ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.8),
            A.OneOf([A.GaussianBlur(sigma_limit=(0.1, 2.0)), A.ToGray()], p=0.5),
            A.CoarseDropout(p=0.25),
            A.Normalize(MEAN, STD),
            ToTensorV2(),
        ]
    )


def competition():
    """The long tail of albumentations, as in competition and segmentation code."""
    blurs = [A.MotionBlur(blur_limit=5), A.MedianBlur(blur_limit=5), A.Blur(blur_limit=3)]
    return A.Compose(
        [
            A.RandomResizedCrop((256, 256), scale=(0.5, 1.0)),
            A.HorizontalFlip(),
            A.OneOf([*blurs, A.GaussNoise()], p=0.7),
            A.OneOf([A.OpticalDistortion(), A.GridDistortion(), A.ElasticTransform()], p=0.5),
            A.Perspective(p=0.3),
            A.OneOf([A.CLAHE(), A.RandomGamma(), A.Sharpen()], p=0.7),
            A.HueSaturationValue(),
            A.Normalize(MEAN, STD),
            ToTensorV2(),
        ]
    )


def keep(pixels, **_):
    return pixels


def alternating(size=128):
    """The worst mix that we know: steps that do nothing and have no kernel, between cheap ones."""
    pairs = [step for _ in range(4) for step in (A.Lambda(keep, keep), A.HorizontalFlip())]
    return A.Compose([*pairs, A.CenterCrop(size, size, pad_if_needed=True)])


def cifar():
    steps = [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), T.ToTensor()]
    return T.Compose([*steps, T.Normalize(MEAN, STD), T.RandomErasing()])


def cut_out(tensor):
    top, left = np.random.randint(-8, 24, 2)
    tensor[:, max(top, 0) : top + 16, max(left, 0) : left + 16] = 0
    return tensor


def cifar_cutout():
    """`cifar`, with a function of the user's own in place of the erasing."""
    return T.Compose([*cifar().transforms[:-1], cut_out])


def cifar_in_ffcv():
    from ffcv import transforms as F
    from ffcv.fields.decoders import SimpleRGBImageDecoder

    steps = [F.RandomTranslate(4), F.RandomHorizontalFlip(), F.Cutout(8)]
    return [SimpleRGBImageDecoder(), *steps, *finish_in_ffcv()]


def segmentation(**parameters):
    geometry = [A.SmallestMaxSize(320), A.RandomCrop(256, 256), A.HorizontalFlip()]
    colour = A.ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.8)
    return A.Compose([*geometry, colour, A.Normalize(MEAN, STD), ToTensorV2()], **parameters)


def segmentation_v2(*cleanup):
    geometry = [v2.Resize(320), v2.RandomCrop(256), v2.RandomHorizontalFlip(), *cleanup]
    colour = v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8)
    floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    return v2.Compose([*geometry, colour, *floats])


def detection():
    return segmentation(bbox_params=A.BboxParams("pascal_voc", ["labels"], min_visibility=0.2))


def detection_v2():
    return segmentation_v2(v2.SanitizeBoundingBoxes())


def detection_ragged():
    """The default preset of torchvision's detection reference. Its models resize for themselves."""
    floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    boxes = [v2.ConvertBoundingBoxFormat("XYXY"), v2.SanitizeBoundingBoxes()]
    return v2.Compose([v2.RandomHorizontalFlip(), *floats, *boxes, v2.ToPureTensor()])


# The next recipes keep their steps inside code of their own, as most training code does.


class Preset:
    def __init__(self):
        self.steps = basic()

    def __call__(self, image):
        return self.steps(image)


class RandomBlur:
    def __init__(self, p):
        self.p = p

    def __call__(self, image):
        return image if random.random() > self.p else blur_with_pillow(image)


def random_solarize(image):
    return ImageOps.solarize(image) if np.random.rand() < 0.2 else image


def make_view(size, scale, *extra):
    return T.Compose(
        [
            T.RandomResizedCrop(size, scale, interpolation=T.InterpolationMode.BICUBIC),
            T.RandomHorizontalFlip(),
            T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            T.RandomGrayscale(0.2),
            *extra,
            T.ToTensor(),
            T.Normalize(MEAN, STD),
        ]
    )


def two_crops():
    view = make_view(224, (0.2, 1.0), RandomBlur(0.5))
    return lambda image: [view(image), view(image)]


class MultiCrop:
    def __init__(self):
        self.first = make_view(224, (0.4, 1.0), RandomBlur(1.0))
        self.second = make_view(224, (0.4, 1.0), RandomBlur(0.1), random_solarize)
        self.small = make_view(96, (0.05, 0.4), RandomBlur(0.5))

    def __call__(self, image):
        large = [self.first(image), self.second(image)]
        return {"large": large, "small": [self.small(image) for _ in range(8)]}


def library_blur(p):
    """The library's closest step to `RandomBlur`: the same sigmas, with another filter."""
    return T.RandomApply([T.GaussianBlur(9, (0.1, 2.0))], p)


def multi_crop_plain():
    second = make_view(224, (0.4, 1.0), library_blur(0.1), T.RandomSolarize(128, 0.2))
    small = make_view(96, (0.05, 0.4), library_blur(0.5))
    return [make_view(224, (0.4, 1.0), library_blur(1.0)), second, *[small] * 8]


class OwnWindow(T.RandomResizedCrop):
    @staticmethod
    def get_params(img, scale, ratio):
        side = torch.empty(1).uniform_(*scale).item() ** 0.5
        height, width = round(img.height * side), round(img.width * side)
        top = torch.randint(img.height - height + 1, ()).item()
        left = torch.randint(img.width - width + 1, ()).item()
        return top, left, height, width


def subclassed():
    return T.Compose([lambda image: image.convert("RGB"), OwnWindow(224), *basic().transforms[1:]])


def shrink_to_square(image, side=128):
    while min(image.size) >= 2 * side:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    size = [round(length * side / min(image.size)) for length in image.size]
    pixels = np.array(image.resize(size, Image.Resampling.BICUBIC))
    top, left = ((length - side) // 2 for length in pixels.shape[:2])
    return Image.fromarray(pixels[top : top + side, left : left + side])


def diffusion():
    steps = [shrink_to_square, T.RandomHorizontalFlip(), T.ToTensor()]
    return T.Compose([*steps, lambda tensor: tensor * 2 - 1])


def diffusion_plain():
    steps = [T.Resize(128, T.InterpolationMode.BICUBIC), T.CenterCrop(128)]
    return T.Compose([*steps, T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(0.5, 0.5)])


def wrapped_albu():
    steps = albu()
    return lambda image: steps(image=np.array(image))["image"]


def vit():
    from transformers import ViTImageProcessor

    processor = ViTImageProcessor()
    return lambda image: processor(image, return_tensors="pt")["pixel_values"][0]


def without_kernels(image):
    """Code of the user's own in which no call has a kernel."""
    small = image.reduce(3).filter(ImageFilter.SHARPEN).effect_spread(2)
    pixels = np.resize(np.asarray(small), (3, 96, 96)).astype(np.float32)
    return pixels + np.random.rand(*pixels.shape).astype(np.float32)


def detection_target():
    """A fixed-size detector's recipe, which makes its own target."""
    geometry = [v2.RandomZoomOut(side_range=(1.0, 2.0)), v2.RandomHorizontalFlip()]
    geometry += [v2.Resize((640, 640)), v2.SanitizeBoundingBoxes()]
    floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    steps = v2.Compose([v2.RandomPhotometricDistort(), *geometry, *floats])

    def augment(image, rows):
        corners = torch.tensor(rows, dtype=torch.float32).view(-1, 4)
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=image.size[::-1])
        return steps(image, {"boxes": boxes, "labels": torch.arange(len(rows))})

    return augment


def segmentation_target():
    """One transform is called on the image and on its mask, from the same generator state."""
    crop = T.Compose([T.RandomCrop(480, pad_if_needed=True), T.RandomHorizontalFlip()])

    def augment(image, mask):
        side = random.randint(260, 780)
        image, mask = TF.resize(image, side), TF.resize(mask, side, T.InterpolationMode.NEAREST)
        with torch.random.fork_rng(devices=()):
            mask = crop(mask)
        image = TF.convert_image_dtype(TF.pil_to_tensor(crop(image)))
        return TF.normalize(image, MEAN, STD), torch.as_tensor(np.array(mask)).long()

    return augment


RECIPES = {
    "basic": Recipe(basic, basic_in_ffcv),
    "evaluation": Recipe(evaluation, evaluation_in_ffcv),
    "deit": Recipe(deit),
    "deit_mixed": Recipe(deit, build_mixer=mixup),
    "simclr": Recipe(lambda: [simclr()] * 2),
    "multicrop": Recipe(multicrop),
    "moco": Recipe(moco),
    "albu": Recipe(albu),
    "competition": Recipe(competition),
    "preset": Recipe(Preset, build_plain=basic),
    "two_crops": Recipe(
        two_crops, build_plain=lambda: [make_view(224, (0.2, 1.0), library_blur(0.5))] * 2
    ),
    "multi_crop": Recipe(MultiCrop, build_plain=multi_crop_plain),
    "subclassed": Recipe(subclassed, build_plain=basic),
    "diffusion": Recipe(diffusion, build_plain=diffusion_plain),
    "wrapped_albu": Recipe(wrapped_albu, build_plain=albu),
    "vit": Recipe(vit),
    "no_kernels": Recipe(lambda: without_kernels),
    "alternating": Recipe(alternating),
    "alternating_mask": Recipe(alternating, targets=("mask",)),
    "alternating_small": Recipe(lambda: alternating(size=32), small=True),
    "cifar": Recipe(cifar, cifar_in_ffcv, small=True),
    "cifar_cutout": Recipe(cifar_cutout, small=True),
    "segmentation": Recipe(segmentation, targets=("mask",)),
    "competition_mask": Recipe(competition, targets=("mask",)),
    "segmentation_v2": Recipe(segmentation_v2, targets=("mask",)),
    "detection": Recipe(detection, targets=("boxes", "labels")),
    "detection_v2": Recipe(detection_v2, targets=("boxes", "labels")),
    "detection_ragged": Recipe(detection_ragged, targets=("boxes", "labels"), is_ragged=True),
    "detection_target": Recipe(detection_target, targets=("boxes",), is_whole=True),
    "segmentation_target": Recipe(segmentation_target, targets=("mask",), is_whole=True),
}
