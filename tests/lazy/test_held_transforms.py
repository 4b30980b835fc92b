"""Library transforms inside the user's code are compiled, wherever it keeps them."""

import contextlib
import copy
import importlib
import pickle
import random

import albumentations as A
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from albumentations.pytorch import ToTensorV2
from lightning.pytorch.utilities.seed import isolate_rng
from PIL import Image, ImageFilter, ImageOps
from support.releases import LAZY_TENSORS
from support.tracing import (
    assert_equal,
    assert_invisible,
    assert_same_draws,
    list_inner,
    make_photo,
    read_summary,
)
from timm.data import create_transform
from timm.data.random_erasing import RandomErasing
from timm.utils import random_seed
from torchvision.transforms import v2

from ffcv_bridge import compile

RESIZE = T.Resize(20)


class Attribute:
    def __init__(self, step):
        self.step = step

    def __call__(self, image):
        return self.step(image)


HOLDERS = {
    "attribute": Attribute(RESIZE),
    "nested": Attribute(Attribute(T.Compose([Attribute(RESIZE)]))),
    "module": torch.nn.Sequential(torch.nn.Identity(), RESIZE),
    "global": lambda image: RESIZE(image),
    "set": lambda image: [step(image) for step in {RESIZE}],
    "eval": lambda image: eval("RESIZE")(image),
}


@pytest.mark.parametrize("code", HOLDERS.values(), ids=HOLDERS)
def test_a_held_transform_is_compiled(code):
    compiled = assert_invisible(code)

    assert list_inner(compiled.explain()) == [("Resize", "compiled")]
    assert read_summary(compiled.explain()) == [set(), set()]  # It never reached Pillow.


def test_a_class_of_an_installed_package_is_compiled(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "some_views.py").write_text(
        "import torchvision.transforms as T\nfrom PIL import ImageOps\n"
        "class Views:\n"
        "    def __init__(self): self.step = T.Resize(9)\n"
        "    def __call__(self, image): return [ImageOps.invert(self.step(image))]\n"
    )
    monkeypatch.syspath_prepend(folder)

    plan = assert_invisible(importlib.import_module("some_views").Views()).explain()

    assert list_inner(plan) == [("Resize", "compiled")]
    assert read_summary(plan) == [{"ImageOps.invert"}, set()]


def make_steps(module, *last):
    return module.Compose([module.Resize(30), module.CenterCrop(24), *last])


RECIPES = {
    "v1": make_steps(T, T.ToTensor(), T.Normalize(0.4, 0.2)),
    "v2": make_steps(v2, v2.ToImage(), v2.ToDtype(torch.float32, scale=True)),
    "timm": create_transform(24),
}


@pytest.mark.parametrize("steps", RECIPES.values(), ids=RECIPES)
@LAZY_TENSORS
def test_the_code_can_change_the_tensors_that_it_gets(steps):
    def code(image):
        first, second = steps(image), steps(image)
        first[0] += 1
        return {"views": (first.mul_(2), second), "size": image.size}

    rows = list_inner(assert_invisible(code).explain())

    assert [runs for _, runs in rows] == ["compiled"] * len(steps.transforms)


def test_albumentations_is_compiled_with_its_mask():
    steps = [A.RandomCrop(20, 24), A.HorizontalFlip(), A.RandomRotate90(), A.ToFloat(255)]
    aug = A.Compose([*steps, ToTensorV2()])
    mask = np.array(make_photo())[..., 1]
    compiled = compile(lambda image: aug(image=np.array(image), mask=mask))

    results = [compiled(make_photo()) for _ in range(20)]

    for result in results:
        assert_equal((result["image"][1] * 255).round().byte(), result["mask"])
    assert len({each["mask"].sum().item() for each in results}) > 10
    assert [runs for _, runs in list_inner(compiled.explain())] == ["compiled"] * 5


def test_albumentations_moves_boxes_itself():
    aug = A.Compose([A.HorizontalFlip(p=1)], A.BboxParams("pascal_voc"))

    compiled = assert_invisible(lambda it: aug(image=np.array(it), bboxes=[[1, 2, 9, 9, 0]]))

    assert list_inner(compiled.explain()) == [("HorizontalFlip", "compiled")]


class OwnDefaults(T.Resize):
    def __init__(self):
        super().__init__(20)


class TypeChecked(T.Resize):
    def forward(self, image):
        return super().forward(image) if isinstance(image, Image.Image) else image


class OwnWindow(T.RandomResizedCrop):
    @staticmethod
    def get_params(img, scale, ratio):
        return 1, 2, img.height // 2, img.width // 2


class Inverting(T.Resize):
    def forward(self, image):
        return ImageOps.invert(super().forward(image))


@pytest.mark.parametrize("step", [OwnDefaults(), TypeChecked(20), OwnWindow(9), Inverting(20)])
def test_a_subclass_is_compiled(step):
    plan = assert_invisible(Attribute(T.Compose([step, T.ToTensor()]))).explain()

    assert [runs for _, runs in list_inner(plan)] == ["compiled"] * 2
    assert not read_summary(plan)[1]


@LAZY_TENSORS
def test_a_transform_without_a_kernel_leaves_the_others_compiled():
    steps = T.Compose([T.Resize(30), T.ElasticTransform(0.0), T.ToTensor()])

    rows = list_inner(assert_invisible(Attribute(steps)).explain())

    assert [runs for _, runs in rows] == ["compiled", "python", "compiled"]


class Growing:
    """Changes a setting, a list and a counter between calls."""

    def __init__(self):
        self.calls, self.resize = 0, T.Resize([10, 10])
        self.steps = T.Compose([self.resize])

    def __call__(self, image):
        self.calls += 1
        before = self.steps(image)
        self.resize.size[0] += self.calls % 2
        if self.calls == 3:
            self.steps.transforms.append(T.Pad(1))
        if self.calls == 5:
            self.resize.interpolation = T.InterpolationMode.NEAREST
        return before, self.steps(image)


def test_the_code_can_change_settings_between_calls():
    original, reference = Growing(), Growing()
    compiled = compile(original)

    for _ in range(8):
        assert_equal(compiled(make_photo()), reference(make_photo()))
    assert (original.calls, original.resize.size) == (8, reference.resize.size)


def test_changes_from_outside_take_effect_and_are_compiled():
    code = Attribute(T.Compose([T.Resize((9, 9))]))
    compiled = assert_invisible(code)

    code.step.transforms[0].size = (5, 7)
    assert compiled(make_photo()).size == (7, 5)
    code.step = T.Pad(3, padding_mode="edge")
    assert compiled(make_photo()).size == (67, 53)


class Sampling:
    def __init__(self):
        self.pool = [T.Resize((9, 9)), T.RandomSolarize(99, 1), T.RandomEqualize(1)]
        self.compose, self.other = T.Compose([]), T.Compose([T.RandomInvert(1)])
        self.normalize = T.Normalize([0.5] * 3, torch.ones(3))

    def __call__(self, image):
        self.compose.transforms = random.sample(self.pool, 1)
        self.other.transforms.append(self.compose.transforms[0])
        self.normalize.mean[0] = random.random()
        self.normalize.std.copy_(torch.rand(3) + 1)
        result = self.normalize(T.ToTensor()(self.other(self.compose(image))))
        self.other.transforms.pop()
        return result


def test_lists_and_numbers_that_the_code_changes_in_place_take_effect():
    assert_same_draws(Sampling(), seeds=range(48))


def test_a_transform_that_is_called_for_its_effect_has_it():
    erase = RandomErasing(1, mode="pixel", device="cpu")

    def code(image):
        tensor = T.ToTensor()(RESIZE(image))
        view, before = tensor[:, 2:], tensor.clone()
        erase(tensor)
        assert not torch.equal(tensor, before)
        return tensor, view, before

    assert_same_draws(code)


def test_a_hook_is_called():
    step, seen = T.Resize(9), []
    step.register_forward_hook(lambda module, inputs, result: seen.append(result.size))

    compile(Attribute(step))(make_photo(18, 18))

    assert seen == [(9, 9)]


def test_the_code_sees_its_own_transforms():
    def code(image):
        copies = copy.deepcopy(RESIZE), pickle.loads(pickle.dumps(RESIZE))
        facts = type(RESIZE) is T.Resize, isinstance(RESIZE, T.Resize), repr(RESIZE), RESIZE.size
        return facts, [each(image) for each in copies]

    assert_invisible(code)


@contextlib.contextmanager
def seeded(seed):
    torch.manual_seed(seed)
    yield


def by_alias(seed, restart=torch.manual_seed):
    restart(seed)
    return contextlib.nullcontext()


def by_timm(seed):
    random_seed(seed)
    return contextlib.nullcontext()


SHARINGS = {
    "context manager": seeded,
    "alias": by_alias,
    "timm": by_timm,
    "fork_rng": lambda seed: torch.random.fork_rng([]),
    "isolate_rng": lambda seed: isolate_rng(),
}


@pytest.mark.parametrize("share", SHARINGS.values(), ids=SHARINGS)
def test_an_image_and_a_palette_mask_that_share_a_seed_stay_aligned(share):
    steps = T.Compose([T.RandomResizedCrop(20, interpolation=0), T.RandomHorizontalFlip()])

    def move(image, seed):
        with share(seed):
            return steps(image)

    def code(image):
        mask, seed = Image.frombytes("P", image.size, image.tobytes()), random.getrandbits(30)
        moved = move(ImageOps.solarize(image.resize((61, 47), 0), 256), seed), move(mask, seed)
        assert moved[0].tobytes() == moved[1].tobytes()
        return moved

    assert_same_draws(code, lambda: make_photo(mode="L"))


def test_a_transform_that_is_built_during_the_call_is_compiled():
    compiled = assert_same_draws(lambda it: T.RandomResizedCrop(random.randint(5, 30))(it))

    assert list_inner(compiled.explain()) == [("RandomResizedCrop", "compiled")]


def solarize(image):
    return ImageOps.solarize(image)


def test_steps_after_an_unknown_filter_are_compiled():
    plan = assert_invisible(lambda it: solarize(it.filter(ImageFilter.SHARPEN))).explain()

    assert "ImageOps.solarize" in read_summary(plan)[0]


@pytest.mark.filterwarnings("ignore:.*not writable")
def test_an_array_never_shares_the_images_memory():
    def code(image):
        image = RESIZE(image)
        torch.from_numpy(np.asarray(image)).zero_()
        return image

    assert_invisible(code)
