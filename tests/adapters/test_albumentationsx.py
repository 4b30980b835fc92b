"""What is particular to AlbumentationsX. `make test-albumentationsx` runs these tests on it."""

import random
import threading

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from albumentations.augmentations.geometric import functional as geometric
from support.catalogue import CATALOGUE, DRAW_CASES
from support.loading import assert_same, collect, in_python, list_runs, load_only, make_loader
from support.parity import list_images, make_check
from support.releases import IS_ALBUMENTATIONSX
from support.scenes import CLASSES, SCENES
from torch.utils.data import DataLoader

import ffcv_bridge as fb
from ffcv_bridge.adapters.albumentationsx.settings import UNDERSTOOD
from ffcv_bridge.compiler.codegen.builder import ProgramBuilder
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.lowering import PixelFormat
from ffcv_bridge.utils.errors import TransformError

if not IS_ALBUMENTATIONSX:
    pytest.skip("`make test-albumentationsx` runs these tests", allow_module_level=True)

pytestmark = pytest.mark.slow


class Brighten(A.ImageOnlyTransform):
    """A user's transform, which has no kernel. It adds a random number."""

    def sample_parameters(self, params, data, targets, sampling):
        return A.core.transform_params.SampledParams({"by": sampling.py_random.randrange(1, 99)})

    def apply(self, image, by, **_):
        return image + np.uint8(by)


class OwnDraws(A.ImageOnlyTransform):
    """In a Compose, it draws from its own generators, and not from the Compose's."""

    def apply(self, image, **_):
        return image + self.random_generator.integers(0, 99, 3, np.uint8)


def make_mixed(**settings):
    uncompiled = A.OneOf([A.PixelDropout(0.3), A.SaltAndPepper(), A.ToGray()], p=1)
    return A.Compose([A.RandomCrop(24, 24), uncompiled, A.Rotate(), Brighten(p=1)], **settings)


def in_function(transform):
    return lambda image: transform(image=np.asarray(image))["image"]


def in_main_process(transform):
    lock = threading.Lock()  # It cannot be sent to a worker.
    return lambda image: lock and transform(image=np.asarray(image))["image"]


def call_a_child(composition):
    return lambda image: composition[1](image=np.asarray(image))["image"]


class MakesItLate:
    def __call__(self, image):
        if not hasattr(self, "transform"):
            self.transform = A.PixelDropout(0.3, p=1)
        return self.transform(image=np.asarray(image))["image"]


RECIPES = {
    "split": make_mixed,
    "whole": lambda: in_python(make_mixed()),
    "own-draws": lambda: in_python(A.Compose([OwnDraws(p=1), OwnDraws(p=1)])),
    "traced": lambda: in_function(make_mixed()),
    "traced-alone": lambda: in_function(A.PixelDropout(0.3, p=1)),
    "child-alone": lambda: call_a_child(A.Compose([A.NoOp(), A.PixelDropout(0.3, p=1)])),
    "main-process": lambda: in_main_process(make_mixed()),
    "made-late": MakesItLate,
}


@pytest.mark.parametrize("build", RECIPES.values(), ids=RECIPES)
def test_batches_depend_on_the_seed_alone(data, build):
    def load(batch_size, **arguments):
        with make_loader(data.copies, [build()], batch_size, indices=range(12), **arguments) as it:
            return {index: image.tobytes() for index, image in collect(it).items()}

    first = load(6)

    assert load(4, num_workers=1) == first
    assert len({*first.values(), *load(6, seed=1).values()}) == 24


def test_a_joint_depends_on_the_seed_alone(data):
    def load(**arguments):
        points = A.BboxParams("pascal_voc"), A.KeypointParams("xy")
        steps = [A.RandomGamma(), A.RandomCrop(48, 48), A.Rotate(), Brighten(p=1), A.ColorJitter()]
        joint = fb.Joint(A.Compose(steps, *points))
        pipelines = {"image": [joint.image], "mask": [fb.Decode(), joint.mask]}
        pipelines |= {"boxes": [joint.boxes], "keypoints": [joint.keypoints]}
        with load_only(data.scenes, pipelines, **arguments) as loader:
            return [
                [np.asarray(sample).tobytes() for sample in field] for field in next(iter(loader))
            ]

    first = load()

    assert load(num_workers=1) == first
    assert all(one != other for one, other in zip(first, load(seed=1), strict=True))


def test_compile_gives_the_values_of_a_seeded_compose():
    def run(transform):
        return [
            transform(image=scene.image, mask=scene.mask)["image"].tobytes() for scene in SCENES
        ]

    assert run(fb.compile(make_mixed(seed=1))) == run(make_mixed(seed=1)) != run(make_mixed(seed=2))


def test_uncompiled_children_draw_independently_in_a_dataloaders_workers(data):
    def load():
        twice = A.Compose([A.CenterCrop(8, 8), Brighten(p=1), Brighten(p=1)])
        dataset = fb.Dataset(data.copies.path, in_function(twice))
        generator = torch.Generator().manual_seed(0)
        return torch.cat(
            [images for images, _ in DataLoader(dataset, 32, num_workers=2, generator=generator)]
        )

    images = load()

    added = images[:, 0, 0, 0] - data.copies.images[0][12, 12, 0]
    assert 16 < (added % 2).sum() < 48  # Two equal draws would have an even sum.
    assert_same(load(), images)


def test_compile_notices_a_changed_setting_that_equals_part_of_the_generators_state():
    crop = A.CenterCrop(70, 70)
    compiled = fb.compile(crop)  # `pad_if_needed` is False, as is a flag of its generators.
    compiled(image=SCENES[3].image)

    crop.pad_if_needed = True

    assert compiled(image=SCENES[0].image)["image"].shape == (70, 70, 3)
    assert compiled.explain().steps[0].runs == "compiled"


def test_the_callers_own_draws_are_left_alone(data):
    transform, twin = make_mixed(seed=1), make_mixed(seed=1)

    with make_loader(data.copies, [in_main_process(transform)]) as loader:
        collect(loader)

    assert_same(*(compose(image=SCENES[2].image)["image"] for compose in (transform, twin)))


def keep_first_channel(mask, **_):
    return mask[..., :1]


FOR_MASKS = {
    "relabelled": lambda: A.Compose(
        [A.CenterCrop(56, 56), A.HorizontalFlip(p=1)],
        semantic_mask_label_mappings={"HorizontalFlip": {7: 90, 90: 7}},
    ),
    "channel-axis": lambda: A.Compose([A.CenterCrop(56, 56), A.Lambda(mask=keep_first_channel)]),
    "transposed": lambda: A.Compose([A.CenterCrop(56, 56), A.ToTensorV2(transpose_mask=True)]),
}


@pytest.mark.parametrize("build", FOR_MASKS.values(), ids=FOR_MASKS)
def test_masks_are_those_of_the_whole_compose(data, build):
    def load(**arguments):
        joint = fb.Joint(build())
        pipelines = {"image": [joint.image], "mask": [fb.Decode(), joint.mask]}
        return next(iter(load_only(data.scenes, pipelines, **arguments)))[1]

    def call(transform):
        return np.stack([transform(image=scene.image, mask=scene.mask)["mask"] for scene in SCENES])

    expected = call(build())

    assert_same(call(fb.compile(build())), expected)
    assert_same(masks := load(), load(compile=False))
    assert_same(np.asarray(masks).reshape(expected.shape), expected)


def test_keypoints_that_swap_by_label_are_refused(data):
    mapping = {"HorizontalFlip": {"labels": {0: 1, 1: 0}}}
    parameters = A.KeypointParams("xy", ["labels"], label_mapping=mapping)
    joint = fb.Joint(A.Compose([A.HorizontalFlip()], keypoint_params=parameters))

    with pytest.raises(fb.PipelineError, match=r"label_mapping.*\.target"):
        load_only(data.scenes, {"image": [joint.image], "keypoints": [joint.keypoints]})


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: A.GaussianBlur(volume_mode="3d", p=1), "volume_mode='3d'"),
        (lambda: A.MedianBlur((3, 31), p=1), "blur_range="),  # Not its former name, blur_limit.
        (lambda: A.RandomBrightnessContrast(ensure_safe_output=True, p=1), "ensure_safe_output"),
    ],
)
def test_settings_without_a_kernel_are_declined(build, reason):
    with pytest.raises(d.Declined, match=reason):
        make_check(build(), "array")


def test_an_argument_that_a_later_release_adds_is_declined(monkeypatch):
    names = (*A.Resize(4, 4).get_transform_init_args_names(), "antialias")
    monkeypatch.setattr(A.Resize, "_transform_init_args_names_cache", names)

    with pytest.raises(d.Declined, match="antialias"):
        make_check(A.Resize(4, 4), "array")


def test_a_crop_beyond_the_image_fails_as_in_the_library():
    crop, image = A.Crop(0, 0, 101, 20), SCENES[0].image

    with pytest.raises(ValueError, match="crop"):
        crop(image=image)
    with pytest.raises(TransformError):
        make_check(crop, "array").run_kernels(image, 0.5)


def test_a_clipped_normalize_gives_the_librarys_values(data):
    normalize = A.Normalize(clip_range=(-1, 0.5))
    loader = make_loader(data.small, [normalize], 100)

    assert "python" not in list_runs(loader)
    expected = [normalize(image=image)["image"] for image in data.small.images]
    assert_same(np.asarray(next(iter(loader))[0]), np.stack(expected))


def test_windows_match_the_librarys_for_any_image_size():
    generator = random.Random(0)
    for _ in range(40):
        scale = sorted(generator.random() ** 3 for _ in range(2))
        ratio = sorted(generator.lognormvariate(0, 1.5) for _ in range(2))
        check = make_check(A.RandomResizedCrop((16, 16), scale, ratio, interpolation=0), "array")
        for _ in range(10):
            size, quantile = generator.choices([1, 2, 5, 31, 200], k=2), generator.random()
            image = np.dstack([*np.indices(size, np.uint8), np.zeros(size, np.uint8)])
            assert_same(check.run_kernels(image, quantile), check.run_library(image, quantile))


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        lambda **it: A.GaussNoise((0.1, 0.1), **it),
        lambda **it: A.MultiplicativeNoise((0.7, 1.3), elementwise=True, **it),
    ],
    ids=["added", "multiplied"],
)
def test_noise_is_shared_between_channels_as_in_the_library(build, per_channel):
    def summarize(result):
        change = np.asarray(result, float) - 128
        pairs = (change[..., 0], change[..., 1]), (change[:, 1:], change[:, :-1])
        correlations = [np.corrcoef(one.ravel(), other.ravel())[0, 1] for one, other in pairs]
        return change.mean() / 25, change.std() / 25, *correlations

    transform, image = build(per_channel=per_channel, p=1), np.full((200, 301, 3), 128, np.uint8)
    transform.set_random_seed(0)

    actual = make_check(transform, "array").executable.apply(image, 1).movedim(0, 2)

    assert summarize(actual) == pytest.approx(summarize(transform(image=image)["image"]), abs=0.03)


@pytest.mark.parametrize("grid", [(4, 4), (5, 8)])
def test_an_elastic_field_is_one_of_the_librarys_splines(grid):
    """At a fixed quantile the field is constant, so the catalogue cannot show its shape."""
    size, radius = (41, 57), 0.06 * 40
    transform = A.ElasticTransform((0.06, 0.06), grid, border_mode=cv2.BORDER_REPLICATE, p=1)
    reading = make_check(transform, "array").described.reading
    program = ProgramBuilder.start(PixelFormat(2, torch.float32)).add(reading).finish()
    positions = np.dstack(np.indices(size, np.float32))
    units = np.eye(np.prod(grid), dtype=np.float32).reshape(-1, *grid, 1).repeat(2, axis=3)
    basis = np.stack([geometric.expand_control_grid(unit, size)[0] for unit in units], axis=2)

    field = np.asarray(program.apply(positions, 1)) - positions

    inner = [
        array[3:-3, 3:-3].reshape(-1, array.shape[2]).astype(float) for array in (basis, field)
    ]
    points = np.linalg.lstsq(*inner)[0]
    assert np.abs(inner[0] @ points - inner[1]).max() < 1e-4
    assert np.hypot(*points.T).max() < radius * 1.05
    assert points.std(axis=0) == pytest.approx(radius / 2, rel=0.3)


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (2, 2), (3, 70)])
def test_an_elastic_distortion_takes_tiny_images(size):
    check = make_check(A.ElasticTransform(p=1), "array")
    image = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)

    assert (check.run_kernels(image, 0.3).int() - check.run_library(image, 0.3)).abs().max() <= 1


@pytest.mark.parametrize("cells", [3, 5, 12])
def test_a_grid_distortions_mask_differs_only_halfway_between_pixels(cells):
    check = make_check(A.GridDistortion(cells, p=1), "array", 1, is_mask=True)

    for mask in list_images("array", 1):
        size, count = mask.shape[:2], min(cells, *mask.shape[:2])
        equal = [[1.0] * (count + 1) for _ in "xy"]
        steps = geometric.normalize_grid_distortion_steps(size, count, *equal)
        positions = np.array(geometric.generate_grid(size, **steps, num_steps=count))
        is_clear = (abs(positions % 1 - 0.5) > 1e-3).all(axis=0)
        assert_same(
            check.run_kernels(mask, 0.37)[is_clear], check.run_library(mask, 0.37)[is_clear]
        )


def test_the_competition_recipe_is_compiled_with_its_mask(data):
    blurs = [A.MotionBlur(), A.MedianBlur(), A.Blur(), A.GaussNoise()]
    warps = [A.OpticalDistortion(), A.GridDistortion(), A.ElasticTransform()]
    tones = [A.CLAHE(), A.RandomGamma(), A.Sharpen()]
    steps = [A.RandomResizedCrop((48, 48)), *map(A.OneOf, (blurs, warps, tones)), A.Perspective()]
    joint = fb.Joint(A.Compose([*steps, A.HueSaturationValue(), A.Normalize(), A.ToTensorV2()]))

    loader = load_only(data.scenes, {"image": [joint.image], "mask": [fb.Decode(), joint.mask]})

    assert "python" not in list_runs(loader) + list_runs(loader, "mask")[1:]  # After Decode.
    assert np.isin(next(iter(loader))[1], CLASSES).all()


def test_every_compiled_class_has_cases():
    conversions = {"NoOp", "Normalize", "ToFloat", "ToTensorV2"}
    drawn = {type(case.transform).__name__ for case in DRAW_CASES}

    assert {case.build.func.__name__ for case in CATALOGUE} == UNDERSTOOD.keys() - conversions
    for case in CATALOGUE:
        is_random = d.draws(make_check(case.make(), "array").described.reading)
        assert case.build.func.__name__ in drawn or not is_random, case.name
