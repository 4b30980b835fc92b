"""A pipeline that works in FFCV gives the same types, shapes and values here."""

import gc

import ffcv
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from ffcv import transforms as F
from ffcv.fields import JSONField
from ffcv.fields.decoders import CenterCropRGBImageDecoder, IntDecoder, SimpleRGBImageDecoder
from ffcv.loader import OrderOption
from ffcv.pipeline import PipelineSpec
from support.loading import assert_same, collect, first_batch, label_steps, make_loader, to_nchw
from support.operations import Add, AddSharedDraw, InPython, PairDecoder, PairField, StampIndex

from ffcv_bridge import Loader, Views
from ffcv_bridge.ffcv_compat.rowwise import RunRowwise

MEAN, STD = np.array([120.0, 110, 100]), np.array([60.0, 61, 62])
# The stock loader alters one of Numba's types, which causes an error in Numba's cleanup.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]
CUSTOM = {"custom_fields": {"pair": PairField}}


def assert_as_in_ffcv(path, make_pipelines, **arguments):
    arguments = {"batch_size": 6, "num_workers": 2, "seed": 3, "drop_last": False, **arguments}
    ours = Loader(path, pipelines=make_pipelines(), **arguments)
    theirs = ffcv.Loader(path, pipelines=make_pipelines(), **{**arguments, "num_workers": 1})
    assert len(ours) == len(theirs)
    for _ in range(2):
        for our_batch, their_batch in zip(ours, theirs, strict=True):
            for actual, expected in zip(our_batch, their_batch, strict=True):
                assert_same(actual, expected)
                if isinstance(actual, torch.Tensor) and actual.ndim == 4:
                    assert actual.stride() == expected.stride()


class Permute(torch.nn.Module):
    def forward(self, batch):
        return batch.permute(0, 3, 1, 2).flip(0)


def torch_image(**options):
    return [F.ToTensor(), F.ToDevice(torch.device("cpu")), F.ToTorchImage(**options)]


PIPELINES = {
    "defaults": lambda: {},
    "no-decoder": lambda: {"image": [F.RandomHorizontalFlip(1.0)], "label": label_steps()},
    "float16": lambda: {"image": [F.NormalizeImage(MEAN, STD, np.float16), *torch_image()]},
    "view": lambda: {
        "image": [F.NormalizeImage(MEAN, STD, np.float16), F.ToTensor(), F.View(torch.float16)]
    },
    "contiguous": lambda: {"image": [*torch_image(channels_last=False), F.Convert(torch.float32)]},
    "torchvision": lambda: {
        "image": [*torch_image(), F.Convert(torch.float16), T.Normalize(MEAN, STD)]
    },
    "torchvision-on-floats": lambda: {
        "image": [F.NormalizeImage(MEAN, STD, np.float32), *torch_image(), T.Normalize([0], [2])]
    },
    "module": lambda: {"image": [F.ToTensor(), Permute(), F.Convert(torch.int32)]},
    "poison": lambda: {
        "image": [F.Poison(np.full((32, 32, 3), 9), np.full((32, 32), 0.5), [1, 7])],
        "label": [F.ReplaceLabel([1, 7], -1), F.ToTensor()],
    },
    "mixup": lambda: {
        "image": [F.ImageMixup(0.5, False)],
        "label": [F.LabelMixup(0.5, False), F.ToTensor(), F.MixupToOneHot(100)],
    },
    "custom": lambda: {"image": [StampIndex(), Add(3, None), Add(5, False), Add(1, None)]},
    "specs": lambda: {
        "first": PipelineSpec("label", transforms=[F.ToTensor()]),
        "image": PipelineSpec("image", SimpleRGBImageDecoder(), [shared := Add(1, True)]),
        "branch": PipelineSpec(shared, transforms=[F.RandomHorizontalFlip(1.0), F.ToTensor()]),
        "label": None,
    },
}


@pytest.mark.parametrize("make_pipelines", PIPELINES.values(), ids=PIPELINES)
def test_pipelines_match_the_stock_loader(data, make_pipelines):
    assert_as_in_ffcv(data.small_jpeg.path, make_pipelines, indices=range(16))


def test_mixup_labels_match_the_pixels_on_several_threads(data):
    pipelines = {"image": [F.ImageMixup(0.5, False)], "label": [F.LabelMixup(0.5, False)]}

    for images, labels in Loader(data.paged.path, 16, num_workers=2, pipelines=pipelines):
        for image, (own, other, weight) in zip(images, labels, strict=True):
            first, second = (data.paged.images[int(label)] for label in (own, other))
            assert abs(weight * first + (1 - weight) * second - image).max() < 1.01


@pytest.mark.parametrize("os_cache", [True, False])
def test_crop_decoder_matches_the_stock_loader(data, os_cache):
    def make_pipelines():
        return {"image": [CenterCropRGBImageDecoder((40, 56), 0.6)]}

    usable = [i for i, image in enumerate(data.mixed.images) if min(image.shape[:2]) > 1]
    assert_as_in_ffcv(data.mixed.path, make_pipelines, indices=usable, os_cache=os_cache)


@pytest.mark.parametrize("os_cache", [True, False])
def test_all_field_types_match_the_stock_loader(data, os_cache):
    # FFCV leaves stale bytes after short samples, so those fields have a test of their own.
    assert_as_in_ffcv(
        data.everything, lambda: {"blob": None, "json": None}, os_cache=os_cache, **CUSTOM
    )


def test_bytes_and_json_arrive_padded_with_zeros(data):
    (batch,) = Loader(data.everything, 24, **CUSTOM)

    assert batch[5].tolist() == [[i] * (i % 5 + 1) + [0] * (4 - i % 5) for i in range(24)]
    assert JSONField.unpack(batch[6]) == [{"index": i, "text": "é" * i} for i in range(24)]


@pytest.mark.parametrize("order", OrderOption)
def test_orders_match_the_stock_loader(data, order):
    arguments = {"order": order, "indices": range(3, 44), "drop_last": True}
    assert_as_in_ffcv(data.paged.path, lambda: {"image": None}, **arguments)


@pytest.mark.parametrize("order", OrderOption)
def test_process_cache_recycles_pages_safely(data, order):
    loader = make_loader(data.paged, [T.RandomVerticalFlip(1)], 2, os_cache=False, order=order)

    images = collect(loader)

    for index, expected in enumerate(data.paged.images):
        assert_same(images[index], expected[::-1])


def test_ranks_get_their_shards(data, tmp_path):
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.FileStore(str(tmp_path / "store")), rank=0, world_size=1
    )
    try:
        arguments = {"distributed": True, "order": OrderOption.RANDOM}
        assert_as_in_ffcv(data.small.path, lambda: {"image": None}, **arguments)
    finally:
        torch.distributed.destroy_process_group()


def test_the_loader_has_the_stock_attributes(data):
    ours, theirs = (cls(data.small.path, 8, 1, seed=1) for cls in (Loader, ffcv.Loader))

    assert isinstance(ours, ffcv.Loader)
    assert {name for name in vars(theirs) if not name.startswith("_")} <= set(dir(ours))
    for name in ("fname", "batch_size", "num_workers", "seed", "field_name_to_f_ix", "pipelines"):
        assert getattr(ours, name) == getattr(theirs, name)


def test_one_instance_shares_its_state_between_fields(data):
    add = AddSharedDraw()
    pipelines = {
        "image": None,
        "label": [IntDecoder(), add],
        "again": PipelineSpec("label", IntDecoder(), [InPython(np.negative), add]),
    }

    label, again = next(iter(Loader(data.small.path, 50, pipelines=pipelines)))

    index = np.arange(50)[:, None]
    assert_same(label - index, again + index)
    assert len(np.unique(label - index)) > 40


def test_an_in_place_step_never_affects_another_branch(data):
    resize = T.Resize(16)
    pipelines = {
        "image": [resize, F.Cutout(16, (1, 1, 1))],
        "python": PipelineSpec(resize, transforms=[lambda array: np.add(array, 1, out=array)]),
        "compiled": PipelineSpec(resize, transforms=[T.ToTensor()]),
        "plain": PipelineSpec(resize),
        "label": None,
    }

    cut, python, compiled, plain = next(iter(Loader(data.small.path, 8, pipelines=pipelines)))

    assert_same(plain, first_batch(data.small, [resize]))
    assert (cut == 1).all()
    assert_same(python, plain + 1)
    assert_same(compiled, to_nchw(plain) / 255)


@pytest.mark.parametrize(("recompile", "added"), [(False, 1), (True, 2)])
def test_recompile_regenerates_custom_code(data, recompile, added):
    add = Add(1, jit_mode=False)
    loader = make_loader(data.small, [add], recompile=recompile)
    add.amount = 2

    assert_same(collect(loader)[0], data.small.images[0] + np.uint8(added))


def test_a_new_operation_never_gets_the_code_of_one_that_it_replaces(data):
    views = Views(steps := [Add(0, jit_mode=False)])
    loader = make_loader(data.small, [views])

    for amount in range(1, 20):
        gc.collect()
        steps[0] = Add(amount, jit_mode=False)
        ((images,), _) = next(iter(loader))
        assert_same(images[0], data.small.images[0] + np.uint8(amount))


def test_a_custom_fields_default_decoder_is_generated_once(data, monkeypatch):
    decoders, generate = [], PairDecoder.generate_code
    monkeypatch.setattr(
        PairDecoder, "generate_code", lambda decoder: decoders.append(decoder) or generate(decoder)
    )
    pipelines = {"pair": [InPython(np.negative)]}  # A custom operation is planned at each epoch.
    loader = Loader(data.everything, 6, pipelines=pipelines, **CUSTOM)

    for _ in range(2):
        next(iter(loader))

    assert len(decoders) == 1


def test_an_operation_that_numba_refuses_runs_in_python_if_it_did_not_ask_for_numba(data):
    untypable = InPython(lambda batch: torch.from_numpy(batch).flip(1).numpy(), jit_mode=None)

    images = first_batch(data.small, [T.RandomVerticalFlip(1), untypable])

    assert_same(images, np.stack(data.small.images[:8]))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_kernels_for_ffcv_operations_give_what_ffcv_code_gives(data, dtype):
    steps = [F.RandomHorizontalFlip(), F.RandomTranslate(1, (1, 2, 3))]
    steps.append(F.NormalizeImage(MEAN, STD, dtype))

    def list_outcomes(compile):
        loader = make_loader(data.copies, steps, 400, indices=[0] * 400, compile=compile)
        tasks = [step.action for stage in loader.code.stages for step in stage.steps]
        assert sum(isinstance(task, RunRowwise) for task in tasks) == (0 if compile else 3)
        return {image.tobytes() for images, _ in loader for image in images}

    assert list_outcomes(True) == list_outcomes(False)
    assert len(list_outcomes(True)) == 2 * 3 * 3


@pytest.mark.parametrize(
    "operation", [F.RandomBrightness(0.5), F.RandomContrast(0.5), F.RandomSaturation(0.5)]
)
def test_colour_operations_change_about_half_of_the_samples(data, operation):
    images = first_batch(data.copies, [operation], 64)

    changed = [image.tobytes() for image in images if (image != data.copies.images[0]).any()]
    assert 20 <= len(set(changed)) <= 44


@pytest.mark.parametrize(
    ("steps", "expect"),
    [
        ([F.ToTensor(), F.ToDevice("cpu")], torch.from_numpy),
        ([F.ToDevice("cpu")], torch.from_numpy),
        ([F.Convert(np.float32)], lambda batch: batch.astype(np.float32)),
        ([F.Convert(torch.half), F.ToTensor()], lambda batch: torch.from_numpy(batch).half()),
        ([F.Convert(torch.bfloat16)], lambda batch: torch.from_numpy(batch).bfloat16()),
        ([F.ToTensor(), F.Convert(np.float64)], lambda batch: torch.from_numpy(batch).double()),
        ([F.ToTorchImage()], to_nchw),
        ([F.ModuleWrapper(T.RandomVerticalFlip(1))], lambda batch: batch[:, ::-1]),
    ],
)
def test_conversions_work_in_any_position(data, steps, expect):
    assert_same(first_batch(data.small, steps), expect(np.stack(data.small.images[:8])))


def test_squeeze_keeps_a_last_batch_of_one(data):
    labels = [labels for _, labels in make_loader(data.small, [], 33)]

    assert_same(labels[-1], torch.tensor([99]))
