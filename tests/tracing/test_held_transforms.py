"""Library transforms inside the user's code are compiled, wherever it keeps them."""

import collections
import copy
import functools
import importlib
import pickle
import random
import types
from dataclasses import dataclass

import albumentations as A
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from albumentations.pytorch import ToTensorV2
from PIL import Image, ImageFilter, ImageOps
from support.tracing import assert_equal, assert_invisible, list_inner, make_photo, read_summary
from timm.data import create_transform
from torchvision.transforms import v2

from ffcv_bridge import compile

RESIZE = T.Resize(20)
BY_NAME = {"train": [RESIZE]}


class Attribute:
    def __init__(self, step):
        self.step = step

    def __call__(self, image):
        return self.step(image)

    def train(self, image):
        return self.step(image)


class ClassAttribute:
    step = RESIZE

    def __call__(self, image):
        return self.step(image)


@dataclass(frozen=True, slots=True)
class Slots:
    step: object

    def __call__(self, image):
        return self.step(image)


class Module(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.steps = torch.nn.ModuleList([step])

    def forward(self, image):
        return self.steps[0](image)


def apply(image, step):
    return step(image)


def use_global(image):
    return RESIZE(image)


def close_over(step):
    return lambda image: step(image)


HOLDERS = {
    "attribute": Attribute(RESIZE),
    "nested": Attribute(Attribute(T.Compose([Attribute(RESIZE)]))),
    "method": Attribute(RESIZE).train,
    "class": ClassAttribute(),
    "slots": Slots(RESIZE),
    "module": Module(RESIZE),
    "closure": close_over(RESIZE),
    "default": lambda image, step=RESIZE: step(image),
    "global": use_global,
    "helper": lambda image: use_global(image),
    "containers": lambda image: [step(image) for step in BY_NAME["train"]],
    "namespace": lambda image, it=types.SimpleNamespace(step=RESIZE): it.step(image),  # noqa: B008
    "partial": functools.partial(apply, step=RESIZE),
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

    assert ("HorizontalFlip", "python") in list_inner(compiled.explain())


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


def test_a_transform_without_a_kernel_leaves_the_others_compiled():
    steps = T.Compose([T.Resize(30), T.Pad(-1), T.ToTensor()])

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
    code.step = T.CenterCrop(3)
    assert compiled(make_photo()).size == (3, 3)
    assert list_inner(compiled.explain()) == [("CenterCrop", "compiled")]


def test_a_hook_is_called():
    step, seen = T.Resize(9), []
    step.register_forward_hook(lambda module, inputs, result: seen.append(result.size))

    compile(Attribute(step))(make_photo(18, 18))

    assert seen == [(9, 9)]


def test_a_stand_in_passes_for_its_transform():
    def code(image):
        copies = copy.deepcopy(RESIZE), pickle.loads(pickle.dumps(RESIZE))
        facts = type(RESIZE) is T.Resize, isinstance(RESIZE, T.Resize), repr(RESIZE), RESIZE.size
        return facts, [each(image) for each in copies]

    assert_invisible(code)


@pytest.mark.parametrize("how", ["seed", "state"])
def test_code_that_reseeds_moves_an_image_and_a_palette_mask_alike(how):
    steps = T.Compose([T.RandomCrop(20), T.RandomHorizontalFlip()])

    def by_seed(image, mask):
        seed = random.getrandbits(30)
        return [(torch.manual_seed(seed), steps(each))[1] for each in (image, mask)]

    def by_state(image, mask):
        state = torch.get_rng_state()
        return [(torch.set_rng_state(state), steps(each))[1] for each in (image, mask)]

    compiled, image = compile({"seed": by_seed, "state": by_state}[how]), make_photo(mode="L")
    for _ in range(10):
        moved, mask = compiled(image, Image.frombytes("P", image.size, image.tobytes()))
        assert moved.tobytes() == mask.tobytes()


def test_each_call_draws_anew_with_the_librarys_distribution():
    flip = T.RandomHorizontalFlip(0.3)
    compiled = compile(lambda image: [flip(image).tobytes() != image.tobytes() for _ in "ab"])
    torch.manual_seed(0)

    flips = np.array([compiled(image) for image in [make_photo(4, 1)] * 2000])

    np.testing.assert_allclose([*flips.mean(0), flips.all(1).mean()], [0.3, 0.3, 0.09], atol=0.03)


def solarize(image):
    return ImageOps.solarize(image)


HOLDER = Attribute(RESIZE)
KEYS = {"function": solarize, "transform": RESIZE, "object": HOLDER, "method": HOLDER.train}
LOOK_UPS = {
    "dict": dict.fromkeys,
    "set": set,
    "counter": collections.Counter,
    "deque": collections.deque,
    "list": list,
}


@pytest.mark.parametrize("step", KEYS.values(), ids=KEYS)
@pytest.mark.parametrize("make", LOOK_UPS.values(), ids=LOOK_UPS)
def test_a_step_is_found_where_the_code_looks_it_up(step, make):
    steps, known, pairs = [step], make([step]), {(step, 1): 3}

    assert_invisible(lambda image: [(it(image), it in known) for it in steps])
    assert_invisible(lambda image: [(it(image), pairs[it, 1]) for it in steps])


def test_named_tuples_and_default_dicts_are_searched():
    named = collections.namedtuple("Steps", "first")(RESIZE)
    by_name = collections.defaultdict(list, last=T.CenterCrop(5))

    plan = assert_invisible(lambda image: by_name["last"](named.first(image))).explain()

    assert sorted(list_inner(plan)) == [("CenterCrop", "compiled"), ("Resize", "compiled")]


def test_class_attributes_stay_the_classs_own():
    class Counting:
        step, calls = RESIZE, 0

        @classmethod
        def count(cls):
            cls.calls += 1

        def __call__(self, image):
            self.count()
            return self.step(image)

    compiled = assert_invisible(Counting())
    Counting.step = T.CenterCrop(3)

    assert compiled(make_photo()).size == (3, 3)
    assert Counting.calls == 5


def test_an_attribute_is_not_taken_for_a_global_of_its_name():
    settings = types.SimpleNamespace(RESIZE=(5, 5))

    plan = assert_invisible(lambda image: image.resize(settings.RESIZE)).explain()

    assert not list_inner(plan)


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
