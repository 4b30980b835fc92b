"""Hugging Face's image processors. These tests share a file, as importing transformers is slow."""

import functools
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import torchvision.transforms as T
from PIL import Image
from support.loading import load_only
from support.tracing import assert_equal, list_inner, make_photo, read_summary
from torch.utils.data import default_collate

from ffcv_bridge import Dataset, compile
from ffcv_bridge.loading.workers.array_refs import ArrayRef, put, take

pytestmark = pytest.mark.slow

SQUARE = {"height": 24, "width": 24}
SETTINGS = {
    "ViT": ("ViT", {"size": {"height": 20, "width": 31}}),
    "CLIP": ("CLIP", {"size": {"shortest_edge": 24}, "crop_size": SQUARE}),
    "SigLIP": ("Siglip", {"size": SQUARE}),
    "DINOv2": ("Bit", {"size": {"shortest_edge": 29}, "crop_size": SQUARE}),
    "ConvNeXt": ("ConvNext", {"size": {"shortest_edge": 24}}),
    "ConvNeXt uncropped": ("ConvNext", {"size": {"shortest_edge": 384}}),
    "DeiT": ("DeiT", {"size": {"height": 27, "width": 29}, "crop_size": SQUARE}),
    "BEiT": ("Beit", {"size": SQUARE, "do_reduce_labels": True}),
    "padding crop": ("CLIP", {"do_resize": False, "crop_size": {"height": 50, "width": 30}}),
    "rescale only": ("ViT", {"size": SQUARE, "do_normalize": False, "rescale_factor": 0.01}),
    "uint8": ("ViT", {"size": SQUARE, "do_normalize": False, "do_rescale": False}),
}
BACKENDS = pytest.mark.parametrize("backend", ["", "Pil"], ids=["torchvision", "pil"])


@pytest.fixture(scope="module")
def transformers():
    """Imported here, so that collecting the other tests does not wait for it."""
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 6):
        pytest.skip("transformers 5 needs a newer torch")
    return pytest.importorskip("transformers", "5.27")


@pytest.fixture
def make(transformers):
    def make_processor(case="ViT", backend="", **changes):
        model, settings = SETTINGS[case]
        return getattr(transformers, f"{model}ImageProcessor{backend}")(**settings | changes)

    return make_processor


def pixel_values(processor):
    return lambda image: processor(image, return_tensors="pt")["pixel_values"][0]


def assert_same_feature(actual, expected):
    assert type(actual) is type(expected)
    assert_equal(dict(actual), dict(expected))


def read_row(compiled):
    (row,) = [it for it in compiled.explain().steps if "ImageProcessor" in it.name]
    return row


def make_noise(height, width):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


@BACKENDS
@pytest.mark.parametrize("case", SETTINGS)
def test_a_processor_is_compiled_with_its_own_pixels(make, case, backend):
    code = pixel_values(make(case, backend))
    compiled = compile(code)
    sizes = (1, 1), (3, 40), (24, 24), (47, 29), (53, 27), (131, 90)

    for image in (make_photo(), *(make_noise(*size) for size in sizes)):
        assert_equal(compiled(image), code(image))

    assert read_row(compiled).runs == "compiled"
    assert "pixels are made" not in str(compiled.explain())


@pytest.mark.parametrize("resample", [Image.Resampling.NEAREST, Image.Resampling.LANCZOS, 3])
def test_the_pil_backend_has_pillows_filters(make, resample):
    code = pixel_values(make("DINOv2", "Pil", resample=resample))
    compiled = compile(code)

    assert_equal(compiled(make_photo()), code(make_photo()))
    assert read_row(compiled).runs == "compiled"


CALLS = {
    "lists by default": lambda p, im: p(im),
    "arrays": lambda p, im: p(im, return_tensors="np"),
    "keyword": lambda p, im: p(images=im, return_tensors="pt"),
    "preprocess": lambda p, im: p.preprocess(images=im, return_tensors="pt"),
    "several": lambda p, im: p([im, im.crop((3, 4, 30, 40)), im.convert("L")], return_tensors="pt"),
    "several as a list": lambda p, im: p((im, im.rotate(90))),
    "an array": lambda p, im: p(np.array(im), return_tensors="pt"),
    "a tensor": lambda p, im: p(T.functional.pil_to_tensor(im), return_tensors="np"),
}


@BACKENDS
@pytest.mark.parametrize("call", CALLS)
def test_each_way_to_call_it_is_compiled(make, call, backend):
    code = functools.partial(CALLS[call], make("CLIP", backend))
    compiled = compile(code)

    assert_same_feature(compiled(make_photo()), code(make_photo()))
    assert read_row(compiled).runs == "compiled"


@pytest.mark.parametrize(
    "call",
    [
        lambda p, im: p(im, do_normalize=False),
        lambda p, im: p(im, size={"height": 8, "width": 9}),
        lambda p, im: p(im.convert("RGBA")),
        lambda p, im: p(np.array(im)[:3]),  # The library takes it for CHW.
    ],
)
def test_other_calls_give_the_librarys_result(make, call):
    code = functools.partial(call, make("CLIP"))

    assert_same_feature(compile(code)(make_photo()), code(make_photo()))


def test_floats_are_resized_within_the_parity_table(make):
    processor, image = make("CLIP"), np.array(make_photo(), np.float32)

    assert_equal(dict(compile(processor)(image)), dict(processor(image)), 1e-5)


@pytest.mark.parametrize(
    "changes",
    [
        {"do_pad": True, "pad_size": {"height": 40, "width": 40}},
        {"size": {"shortest_edge": 20, "longest_edge": 22}},
    ],
)
def test_other_settings_end_in_compiled_functions(make, changes):
    compiled = compile(processor := make(**changes))

    assert_same_feature(compiled(make_photo()), processor(make_photo()))
    assert read_row(compiled).runs == "compiled"


def test_preprocess_of_a_compiled_processor_is_compiled(make):
    compiled = compile(processor := make("CLIP"))

    pixels = np.array(make_photo())
    assert_same_feature(compiled.preprocess(pixels), processor.preprocess(pixels))
    assert "array" in read_row(compiled).input  # An unused transform is tried on a PIL image.
    assert read_row(compiled).runs == "compiled"


def test_a_processor_with_steps_of_its_own_has_its_resize_compiled(transformers):
    compiled = compile(processor := transformers.Qwen2VLImageProcessor())
    images = [make_photo(), make_noise(131, 90)]

    assert_same_feature(*(it(images, return_tensors="pt") for it in (compiled, processor)))
    assert compiled._log.seconds.keys() == {"Qwen2VLImageProcessor"}


def test_segmentation_maps_go_to_the_library(make):
    processor, mask = make("BEiT"), make_photo(mode="L")

    assert_same_feature(compile(processor)(make_photo(), mask), processor(make_photo(), mask))


def test_a_grey_image_that_is_not_converted_gives_the_librarys_result_or_error(make):
    code, grey = pixel_values(make()), make_photo(mode="L")

    assert_equal(compile(code)(grey), code(grey))
    with pytest.raises(ValueError, match="mean must have 1 elements"):
        compile(make(backend="Pil"))(grey)


def test_images_that_cannot_be_stacked_raise_the_librarys_error(make):
    compiled = compile(make("CLIP", do_center_crop=False))

    with pytest.raises(ValueError, match="Unable to convert output 'pixel_values'"):
        compiled([make_photo(), make_photo(30)], return_tensors="pt")


def test_a_subclass_is_compiled_with_the_steps_that_it_replaces(transformers):
    class MirroringImageProcessor(transformers.ViTImageProcessor):
        def preprocess(self, image, **settings):
            return super().preprocess(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), **settings)

    class DarkImageProcessor(transformers.ViTImageProcessor):
        def resize(self, image, **settings):
            return super().resize(image // 2, **settings)

    for cls, forcing in ((MirroringImageProcessor, set()), (DarkImageProcessor, {"__floordiv__"})):
        compiled = compile(processor := cls(size=SQUARE))
        assert_same_feature(compiled(make_photo()), processor(make_photo()))
        assert list_inner(compiled.explain()) == [(cls.__name__, "compiled")]
        assert read_summary(compiled.explain())[1] == forcing


def test_a_processor_of_text_and_images_has_its_image_processor_compiled(transformers, make):
    processor = transformers.CLIPProcessor(make("CLIP"), transformers.CLIPTokenizer())
    compiled = compile(lambda image: processor(images=image, return_tensors="pt"))

    expected = processor(images=make_photo(), return_tensors="pt")
    assert_same_feature(compiled(make_photo()), expected)
    assert read_row(compiled).runs == "compiled"


def test_in_a_compose_it_still_returns_a_batch_feature(make):
    code = T.Compose([T.CenterCrop(30), make(), lambda result: result.pixel_values[0]])
    compiled = compile(code)

    assert_equal(compiled(make_photo()), code(make_photo()))
    assert read_row(compiled).runs == "compiled"


def test_changed_settings_take_effect(make):
    processor = make()
    compiled = compile(code := pixel_values(processor))
    changes = (
        lambda: setattr(processor.size, "height", 11),
        lambda: setattr(processor, "size", {"shortest_edge": 13}),
        lambda: setattr(processor, "image_mean", [0.1, 0.2, 0.3]),
    )

    for change in changes:
        compiled(make_photo())
        change()
        assert_equal(compiled(make_photo()), code(make_photo()))
        assert read_row(compiled).runs == "compiled"


def test_a_compiled_processor_can_be_pickled(make):
    compiled = pickle.loads(pickle.dumps(compile(processor := make())))

    assert_same_feature(compiled(make_photo()), processor(make_photo()))


def test_loaders_and_datasets_give_the_librarys_values(data, make):
    processor, stored = make("DINOv2"), Dataset(data.photos.path)
    code, images = pixel_values(processor), [stored[index][0] for index in range(6)]

    assert_equal(Dataset(data.photos.path, code)[5][0], code(images[5]))
    assert_equal(load(data, code), torch.stack(list(map(code, images))))


@BACKENDS
def test_as_a_step_it_gives_what_a_data_loader_would(data, make, backend):
    processor, stored = make("DINOv2", backend), Dataset(data.photos.path)
    expected = [processor(stored[index][0]) for index in range(6)]

    assert_same_feature(load(data, processor), default_collate(expected))


def test_only_the_plain_arrays_of_a_result_go_through_shared_memory(make):
    result, memory = make()(make_photo()), np.empty(1 << 16, np.uint8)
    result["original"] = make_photo()

    sent = put(result, memory, [(0, len(memory))])

    assert type(sent["pixel_values"][0]) is ArrayRef
    assert_same_feature(take(pickle.loads(pickle.dumps(sent)), memory), result)


def load(data, step):
    pipelines = {"image": [step]}
    with load_only(data.photos.path, pipelines, 6, indices=range(6), num_workers=1) as loader:
        ((batch,),) = loader
        ((name, runs),) = list_inner(loader.explain())
    assert (name.removesuffix("Pil"), runs) == ("BitImageProcessor", "compiled")
    return batch


def test_the_adapters_do_not_import_transformers():
    code = "import sys, ffcv_bridge.adapters.registry; sys.exit('transformers' in sys.modules)"

    subprocess.run([sys.executable, "-c", code], check=True)
