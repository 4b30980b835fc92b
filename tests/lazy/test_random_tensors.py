"""Random programs give the same values, layouts and sharing on lazy tensors as on real ones."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch
import torchvision.transforms as T
import torchvision.transforms.functional as F
from support.tracing import assert_equal, assert_invisible, assert_same_draws, is_lazy, make_photo
from timm.data import create_transform
from timm.data.random_erasing import RandomErasing
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F2

from ffcv_bridge import compile
from ffcv_bridge.lazy.tensor import LazyTensor

STARTS = [
    F.pil_to_tensor,
    F.to_tensor,
    F2.to_image,
    lambda image: F2.to_dtype(F2.to_image(image), scale=True),
    lambda image: F.to_tensor(np.array(image)),
]


def draw_window(it, r):
    top, left = (r.randrange(side) for side in it.shape[-2:])
    return ..., slice(top, top + r.randint(1, 30)), slice(left, r.choice([None, left + 9]))


def reseed(it, r):
    torch.manual_seed(r.randrange(9))
    return it


def write(it, r):
    it[draw_window(it, r)] = 1
    return it


def write_through_numpy(it, r):
    it.numpy()[..., 0] = 0
    return it


# Each takes a tensor and a generator. All are exact.
STEPS = [
    *(reseed, write, write_through_numpy),
    lambda it, r: it[draw_window(it, r)],
    lambda it, r: it.flip(r.choice([-1, -2, 0])),
    lambda it, r: r.choice([it.clone, it.detach, it.contiguous, it.float, it.cpu])(),
    lambda it, r: it.to(r.choice([torch.float32, "cpu"])),
    lambda it, r: r.choice([it.mul, it.add, it.sub, it.mul_, it.add_])(r.choice([1, 2])),
    lambda it, r: r.choice([lambda: it / 255, lambda: 1 - it, lambda: it * 2 - 1])(),
    lambda it, r: it.clamp_(0, 1) if r.random() < 0.5 else torch.clamp(it, 0, 99),
    lambda it, r: it.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    lambda it, r: it.unsqueeze(0)[0] if r.random() < 0.5 else it[None].squeeze(0),
    lambda it, r: torch.stack([it, it.flip(-1)])[r.randrange(2)],
    lambda it, r: torch.cat([it[None], it[None] * 2])[r.randrange(2)],
    lambda it, r: it.transpose(1, 2),
    lambda it, r: it + it.flip(-1),
    lambda it, r: r.choice([copy.copy, copy.deepcopy])(it),
    lambda it, r: pickle.loads(pickle.dumps(it)),
    lambda it, r: tv_tensors.Image(it),
    lambda it, r: it.as_subclass(torch.Tensor),
    lambda it, r: F.normalize(it.float(), [0.5], [2], r.random() < 0.5),
    lambda it, r: F2.normalize(it.float(), [0.5], [2], r.random() < 0.5),
    lambda it, r: F2.to_dtype(it, torch.float32, scale=r.random() < 0.5),
    lambda it, r: F.convert_image_dtype(it),
    lambda it, r: r.choice([T, v2]).RandomHorizontalFlip()(it),
    lambda it, r: r.choice([T, v2]).RandomCrop(min(*it.shape[-2:], 9))(it),
    lambda it, r: r.choice([T, v2]).Pad(r.randint(0, 3), r.randint(0, 1))(it),
    lambda it, r: r.choice([T, v2]).RandomInvert()(it),
    lambda it, r: r.choice([T, v2]).RandomErasing(inplace=r.random() < 0.5)(it),
    lambda it, r: v2.Resize(r.randint(2, 40), T.InterpolationMode.NEAREST_EXACT)(it),
    lambda it, r: (RandomErasing(device="cpu")(it), it)[1] if it.is_floating_point() else it,
    lambda it, r: F.pil_to_tensor(F.to_pil_image(it)) if it.dtype == torch.uint8 else it,
]


def run_program(image, seed):
    """Each step takes any earlier tensor, so views are changed after they were used."""
    r = random.Random(seed)
    tensors = [r.choice(STARTS)(image.resize((31, 23)))]
    for _ in range(r.randint(1, 7)):
        tensors.append(r.choice(STEPS)(r.choice(tensors[-3:]), r))
    kept = r.sample(tensors, r.randint(1, min(3, len(tensors))))
    del tensors
    kept[0].add_(1)
    return kept, [it.__class__ for it in kept], [it.is_contiguous() for it in kept[1:]]


@pytest.mark.parametrize("first", range(0, 1200, 400))
def test_a_random_program_gives_the_same_results(first):
    for seed in range(first, first + 400):
        image = make_photo(mode="L" if seed % 5 == 0 else "RGB")
        try:
            assert_same_draws(lambda it: run_program(it, seed), image.copy, seeds=[seed])  # noqa: B023
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error


BILINEAR, BICUBIC = T.InterpolationMode.BILINEAR, T.InterpolationMode.BICUBIC
TRANSFORMS = {
    "RandomResizedCrop": lambda m: m.RandomResizedCrop(17),
    "RandomResizedCrop bicubic": lambda m: m.RandomResizedCrop(17, interpolation=BICUBIC),
    "Resize": lambda m: m.Resize(19, antialias=False),
    "RandomCrop": lambda m: m.RandomCrop(20, 4, padding_mode="reflect"),
    "CenterCrop": lambda m: m.CenterCrop(35),
    "RandomVerticalFlip": lambda m: m.RandomVerticalFlip(),
    "RandomRotation": lambda m: m.RandomRotation(30, BILINEAR, expand=True),
    "RandomAffine": lambda m: m.RandomAffine(20, (0.1, 0.1), (0.8, 1.2), 9, BILINEAR, fill=1),
    "RandomPerspective": lambda m: m.RandomPerspective(0.3, 1),
    "brightness": lambda m: m.ColorJitter(brightness=0.5),
    "contrast": lambda m: m.ColorJitter(contrast=0.5),
    "saturation": lambda m: m.ColorJitter(saturation=0.5),
    "hue": lambda m: m.ColorJitter(hue=0.3),
    "RandomGrayscale": lambda m: m.RandomGrayscale(0.7),
    "GaussianBlur": lambda m: m.GaussianBlur(5),
    "RandomSolarize": lambda m: m.RandomSolarize(0.5, 0.7),
    "RandomAdjustSharpness": lambda m: m.RandomAdjustSharpness(2, 0.7),
    "RandomAutocontrast": lambda m: m.RandomAutocontrast(0.7),
}
FORMS = {"pil": lambda image: image, "uint8": F.pil_to_tensor, "float": F.to_tensor}
FORMS["cropped"] = lambda image: F.pil_to_tensor(image)[..., 1:, 2:]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("module", [T, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_draws_as_its_library_and_stays_lazy(name, module, form):
    transform, stayed_lazy = TRANSFORMS[name](module), set()

    def code(image):
        given = FORMS[form](image.resize((50, 40)))
        was_lazy, result = is_lazy(given), transform(given)
        stayed_lazy.update([is_lazy(result)] * was_lazy)
        return result, form != "pil" and "Gray" not in name and result.is_contiguous()

    assert_same_draws(code, tolerance=1 / 255 if form == "float" else 1, seeds=range(4))
    assert stayed_lazy == {True} or not LazyTensor.is_allowed


@pytest.mark.parametrize("policy", ["rand-m9-mstd0.5-inc1", "original", None])
def test_timms_recipes_draw_as_the_library(policy):
    steps = create_transform(24, is_training=True, auto_augment=policy, re_prob=0.5)
    results = []

    def code(image):
        results.append(steps(image))
        return results[-1].shape

    assert_same_draws(code, seeds=range(24))

    differences = (torch.stack(results[::2]) - torch.stack(results[1::2])).abs()
    assert differences.mean() < 0.01  # A later step can amplify a warp's rounding.


def test_a_tensor_that_is_kept_becomes_real_when_it_is_used():
    kept = []
    compile(lambda image: kept.append(F.to_tensor(image)))(make_photo())

    assert kept[0].data_ptr()
    assert_equal(kept[0], F.to_tensor(make_photo()))


def assign_data(other, tensor):
    other.data = tensor
    return other


CAST_BLUR = torch.autocast("cpu")(F2.gaussian_blur)
QUESTIONS = {
    "type": lambda it: (type(it) == torch.Tensor, type(it).__name__, torch.is_tensor(it)),  # noqa: E721
    "layout": lambda it: (it.stride(), it.is_contiguous(), it.storage_offset(), it.nbytes),
    "text": repr,
    "numbers": lambda it: (it.tolist(), float(it.mean()), np.asarray(it), np.from_dlpack(it)),
    "iteration": lambda it: [row.sum() for row in it],
    "collation": lambda it: torch.utils.data.default_collate([it, it]),
    "constructors": lambda it: (torch.as_tensor(it) is it, torch.nn.Parameter(it).data),
    "gradient": lambda it: torch.autograd.grad((it.requires_grad_() ** 2).sum(), it),
    "asarray": lambda it: torch.asarray(it, requires_grad=True).sum().requires_grad,
    "data": lambda it: (assign_data(torch.ones(1), it).add_(1), it),
    "module": lambda it: torch.nn.AvgPool2d(2)(it),
    "list subclass": lambda it: torch.cat(type("Views", (list,), {})([it, it]), 1),
    "inference": lambda it: (torch.inference_mode()(it.mean)(), it.is_inference(), it.add_(1)),
    "autocast": lambda it: [blur(it, 3).dtype for blur in (F2.gaussian_blur, CAST_BLUR)],
    "operand": lambda it: (torch.ones(1) + it, torch.zeros(3, 47, 61).copy_(it)),
}


@pytest.mark.parametrize("ask", QUESTIONS.values(), ids=QUESTIONS)
def test_it_answers_like_a_real_tensor(ask):
    assert_invisible(lambda image: ask(F.to_tensor(image)))
