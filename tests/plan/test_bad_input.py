"""`Loader(...)` refuses invalid pipelines and arguments, and names the cause and the remedy."""

from pathlib import Path

import albumentations as A
import numpy as np
import pytest
import torchvision.transforms as T
from ffcv import transforms as F
from ffcv.fields.decoders import CenterCropRGBImageDecoder, IntDecoder, SimpleRGBImageDecoder
from ffcv.loader import OrderOption
from ffcv.pipeline import PipelineSpec
from support.loading import MEAN, STD, collect, make_loader
from torchvision.transforms import v2

from ffcv_bridge import Loader, PipelineError, TransformError


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([T.Resize(9), 3], "entry 1 of its list is 3, which cannot be called. Pass a transform"),
        ([None], "is None, which cannot be called"),
        ("flip", "is 'flip', which cannot be called"),
        ([T.ToTensor], r"is the class ToTensor. Pass an instance of it: ToTensor\(...\)"),
        ([SimpleRGBImageDecoder], "is the class SimpleRGBImageDecoder"),
        ([T.Compose([T.Resize(9), T.ToTensor])], r"step 2 \(ToTensor\) is the class"),
        ([[T.Resize(9)]], "is a list. Unpack it"),
        ([IntDecoder()], "decoder out of place"),
        ([A.NoOp(), SimpleRGBImageDecoder()], r"step 2 \(SimpleRGBImageDecoder\) is a decoder out"),
        ([T.Normalize(MEAN, STD)], r"(?s)step 1 \(Normalize\) failed on every.*such as ToTensor"),
        ([v2.Normalize(MEAN, STD)], "failed on every input type tried"),
        ([lambda image, mask: image], "missing 1 required positional argument"),
        ([lambda image: None], "returned None"),
        ([T.RandomCrop(40)], "larger than input image size"),
        ([T.FiveCrop(9), F.ToTensor()], r"step 2 \(ToTensor\) needs one array or tensor"),
        ([T.ToTensor(), F.NormalizeImage(np.ones(3), np.ones(3), np.float32)], "takes uint8 RGB"),
        ([T.Grayscale(), F.RandomResizedCrop((1, 1), (1, 1), 8)], "takes uint8 RGB"),
        ([T.Grayscale(), F.RandomSaturation(0.5)], "takes RGB"),
        ([T.Grayscale(), F.Cutout(2)], "one value for each channel"),
        ([CenterCropRGBImageDecoder((9, 9), 1.5)], "impossible settings"),
        ([CenterCropRGBImageDecoder(9, 0.5)], r"output_size is \(height, width\)"),
        ([F.ToTensor(), F.ToDevice("abacus")], r"step 2 \(ToDevice\) cannot be set up"),
    ],
)
def test_a_pipeline_that_cannot_work_is_refused(data, steps, message):
    with pytest.raises(PipelineError, match=message) as caught:
        make_loader(data.small, steps)

    assert str(caught.value).startswith("Field 'image'")


ONE, TWO = F.Cutout(1), F.Cutout(2)


@pytest.mark.parametrize(
    ("pipelines", "message"),
    [
        ({"img": [ONE]}, r"'img' is not in the dataset.*\['image', 'label'\].*mean 'image'"),
        ({"extra": PipelineSpec("depth")}, "'depth' is not in the dataset"),
        ({"extra": PipelineSpec(ONE)}, "branches from Cutout, which appears 0 times"),
        ({"image": [ONE, ONE], "extra": PipelineSpec(ONE)}, "appears 2 times"),
        (
            {"a": PipelineSpec(ONE, transforms=[TWO]), "b": PipelineSpec(TWO, transforms=[ONE])},
            "branch from each other",
        ),
        ([ONE], "Pass a dict"),
    ],
)
def test_wrong_fields_and_branches_are_refused(data, pipelines, message):
    with pytest.raises(PipelineError, match=message):
        Loader(data.small.path, 8, pipelines=pipelines)


def test_a_custom_field_needs_its_class(data):
    with pytest.raises(PipelineError, match=r"custom_fields={'pair': MyField}"):
        Loader(data.everything, 8)


def test_the_simple_decoder_needs_one_size(data):
    with pytest.raises(PipelineError, match=r"255 x 241 .* 199 x 251 .*Leave the decoder out"):
        make_loader(data.mixed, [SimpleRGBImageDecoder()])


@pytest.mark.parametrize("steps", [[], [A.HorizontalFlip()], [T.ToTensor(), F.ToDevice("cpu")]])
def test_differing_sizes_in_a_batch_name_both_shapes(data, steps):
    with pytest.raises(TransformError, match=r"sample 0 .*255, 241.*sample 1 .*199, 251.*a Resize"):
        next(iter(make_loader(data.mixed, steps)))


@pytest.mark.parametrize("before", [[], [T.ToTensor(), T.RandomErasing(1)]])
def test_a_crop_too_large_for_one_sample_names_it(data, before):
    with pytest.raises(TransformError, match=r"\(RandomCrop\): sample 7 is smaller.*9 x 5.*Resize"):
        collect(make_loader(data.mixed, [*before, T.RandomCrop(20)]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"indices": [1, 100]}, "holds 100, which is out of range.*from 0 to 99"),
        ({"indices": [-1]}, "holds -1"),
        ({"indices": [0.5]}, "whole numbers"),
        ({"indices": np.ones(100, bool)}, "flatnonzero"),
        ({"indices": [1, 1], "order": OrderOption.QUASI_RANDOM}, "cannot repeat"),
        ({"batch_size": 0}, "batch_size must be a whole number of at least 1"),
        ({"order": "shuffled"}, "OrderOption"),
        ({"on_error": "ignore"}, '"raise" or "skip"'),
    ],
)
def test_bad_arguments_are_refused(data, arguments, message):
    with pytest.raises(ValueError, match=message):
        make_loader(data.small, [], **arguments)


@pytest.mark.parametrize("os_cache", [True, False])
@pytest.mark.parametrize("order", OrderOption)
def test_no_indices_give_no_batches(data, order, os_cache):
    loader = make_loader(data.small, [T.ToTensor()], indices=[], order=order, os_cache=os_cache)

    assert (len(loader), list(loader)) == (0, [])


def test_a_path_names_the_file(data, tmp_path):
    assert len(list(Loader(Path(data.small.path), 50))) == 2
    with pytest.raises(FileNotFoundError, match=r"missing\.beton"):
        Loader(tmp_path / "missing.beton", 50)


@pytest.mark.parametrize(
    ("ratio", "size"),
    [((100, 200), 8), ((0.001, 0.002), 8), ((0, 0), 8), ((-2, -1), 8), ((1, 1), 0)],
)
def test_an_ffcv_crop_that_would_abort_the_process_is_refused(data, ratio, size):
    with pytest.raises(PipelineError, match=r"RandomResizedCrop.*(no crop of 32 x 32|at least 1)"):
        make_loader(data.small, [F.RandomResizedCrop((0.1, 1), ratio, size)])


def test_a_decoder_for_one_size_raises_a_type_error_as_in_ffcv(data):
    with pytest.raises(TypeError, match="needs images of one size"):
        make_loader(data.mixed, [SimpleRGBImageDecoder()])
