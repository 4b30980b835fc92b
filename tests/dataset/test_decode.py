"""`Decode`: image files in a `BytesField`."""

import io

import albumentations as A
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from ffcv import transforms as F
from ffcv.fields.decoders import BytesDecoder
from PIL import Image
from support.loading import assert_same, first_batch, list_runs, load_only
from support.releases import needs
from support.scenes import DAMAGED, FILES
from torchvision.transforms import v2

from ffcv_bridge import DataError, Decode, PipelineError, TransformError

DEEP = pytest.param("deep", marks=needs("PIL", "11", "a resize of 16-bit images"))


def load(data, kind, *steps, **arguments):
    ((batch,),) = load_only(data.files.by_kind, {kind: list(steps)}, **arguments)
    return batch


def open_with_pillow(kind):
    return Image.open(io.BytesIO(FILES[kind][0]))


@pytest.mark.parametrize("os_cache", [True, False])
@pytest.mark.parametrize("kind", FILES)
def test_values_arrive_intact(data, kind, os_cache):
    assert_same(load(data, kind, Decode(), os_cache=os_cache), np.stack([FILES[kind][1]] * 4))


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("kind", ["grey", "palette", "rgba", DEEP, "floats", "jpeg"])
def test_transforms_get_what_they_would_in_a_dataset(data, kind, compile):
    resize = T.Resize((13, 40))
    image = open_with_pillow(kind)

    resized = load(data, kind, Decode(), resize, compile=compile)
    flipped = load(data, kind, Decode(), A.HorizontalFlip(p=1), compile=compile)

    assert_same(resized[0], np.array(resize(image)))
    assert_same(flipped[0], FILES[kind][1][:, ::-1])


@pytest.mark.parametrize("convert", [T.ToTensor(), v2.ToImage(), T.PILToTensor(), F.ToTorchImage()])
def test_sixteen_bits_survive_a_conversion_to_tensors(data, convert):
    batch = load(data, "deep", BytesDecoder(), Decode(), convert)

    assert_same(batch[0], torch.from_numpy(FILES["deep"][1])[None])


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_mode_converts_files_of_all_kinds(data, mode):
    loader = load_only(data.files.mixed, {"file": [Decode(mode), T.CenterCrop(16)]}, len(FILES))

    ((batch,),) = loader

    expected = [T.CenterCrop(16)(open_with_pillow(kind).convert(mode)) for kind in FILES]
    assert_same(batch, np.stack(expected))
    assert list_runs(loader, "file") == ["python", "compiled"]


def test_files_of_mixed_kinds_need_a_mode_or_a_function(data):
    own = [Decode(), lambda image: image.convert("RGB"), T.CenterCrop(16)]
    ((batch,),) = load_only(data.files.mixed, {"file": own}, 3, indices=[0, 1, 2])
    assert batch.shape == (3, 16, 16, 3)

    with pytest.raises(
        TransformError, match=r"sample 7 is uint16.*Decode does if it is given a mode"
    ):
        list(load_only(data.files.mixed, {"file": [Decode(), T.CenterCrop(16)]}))


@pytest.mark.parametrize("index", DAMAGED)
def test_a_damaged_file_is_named(data, index):
    loader = load_only(data.files.damaged, {"file": [Decode()]}, indices=[1, index, 3])

    with pytest.raises(DataError, match=f"Sample {index} of .* in field 'file'"):
        list(loader)


def test_damaged_files_can_be_skipped(data):
    loader = load_only(data.files.damaged, {"file": [Decode()], "label": []}, on_error="skip")

    with pytest.warns(UserWarning, match="left out") as warned:
        ((images, labels),) = loader

    assert labels.flatten().tolist() == [1, 3, 4, 7, 8, 9]
    assert (len(images), len(warned)) == (6, len(DAMAGED))


def test_an_image_field_needs_no_decode_but_takes_it(data):
    assert_same(first_batch(data.small_jpeg, [Decode()]), np.stack(data.small_jpeg.images[:8]))


def test_misuse_gets_a_clear_error(data):
    with pytest.raises(PipelineError, match="no mode 'grey'"):
        Decode("grey")
    with pytest.raises(PipelineError, match=r"holds none\. Use Decode\(\) without a mode"):
        load_only(data.files.mixed, {"label": [Decode("RGB")]})
    with pytest.raises(PipelineError, match=r"out of place.*BytesDecoder or Decode"):
        load_only(data.files.mixed, {"file": [Decode(), Decode()]})
