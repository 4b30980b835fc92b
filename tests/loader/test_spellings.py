"""Arguments that need no FFCV mean what FFCV's objects do."""

import ffcv
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from ffcv import transforms as F
from ffcv.loader import OrderOption

from ffcv_bridge import Decode, Loader, Views, write

CROP = T.Compose([T.RandomCrop(4), T.ToTensor()])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    images = np.random.default_rng(0).integers(0, 256, (22, 6, 8, 3), np.uint8)
    records = [
        {"image": image, "label": number, "caption": str(number), "vector": np.ones(3)}
        for number, image in enumerate(images)
    ]
    write(records, path := tmp_path_factory.mktemp("spellings") / "records.beton")
    return path


@pytest.mark.parametrize(
    ("spelling", "option"),
    [
        ({"shuffle": False}, OrderOption.SEQUENTIAL),
        ({"shuffle": True}, OrderOption.RANDOM),
        *(({"order": option.name.lower()}, option) for option in OrderOption),
    ],
)
def test_an_order_has_the_batches_and_the_state_of_its_option(path, spelling, option):
    loader = Loader(path, 4, 1, seed=3, **spelling)
    expected = Loader(path, 4, 1, seed=3, order=option)

    torch.testing.assert_close(list(loader), list(expected), rtol=0, atol=0)
    assert loader.state_dict() == expected.state_dict()


@pytest.mark.parametrize("other", [{"order": "quasi_random"}, {"sampler": [1, 2]}])
def test_shuffle_is_refused_beside_another_order(path, other):
    with pytest.raises(ValueError, match=r"shuffle .*both set the order"):
        Loader(path, 4, 1, shuffle=True, **other)


def test_a_filtered_loader_still_shuffles(path):
    loader = Loader(path, 11, 1, seed=3, shuffle=True).filter("label", lambda label: label < 11)

    ((_, labels, *_),) = loader

    assert labels.ravel().tolist() != list(range(11))
    assert sorted(labels.ravel().tolist()) == list(range(11))


def test_decoded_labels_are_squeezed_tensors(path):
    loader = Loader(path, 7, 1, pipelines={"label": [Decode()]})
    expected = Loader(path, 7, 1, pipelines={"label": [F.ToTensor(), F.Squeeze()]})

    torch.testing.assert_close(list(loader), list(expected), rtol=0, atol=0)


def test_the_device_gets_every_tensor_and_no_text(path):
    pipelines = {"image": [Views(CROP, CROP)], "label": [Decode()], "caption": [Decode()]}

    views, labels, captions, vectors = next(
        iter(Loader(path, 2, 1, pipelines=pipelines, device="meta"))
    )

    tensors = *views, labels, vectors
    assert {tensor.device for tensor in tensors} == {torch.device("meta")}
    assert [tensor.shape for tensor in tensors] == [(2, 3, 4, 4), (2, 3, 4, 4), (2,), (2, 3)]
    assert captions == ["0", "1"]


def test_the_reader_is_ffcvs_and_has_its_tables(path):
    reader = Loader(path, 4, 1).reader
    expected = ffcv.reader.Reader(str(path))

    assert isinstance(reader, ffcv.reader.Reader)
    assert reader.file_name == expected.file_name
    assert list(map(type, reader.handlers.values())) == list(map(type, expected.handlers.values()))
    for name in vars(expected).keys() - {"handlers", "_custom_handlers"}:
        assert np.all(getattr(reader, name) == getattr(expected, name)), name
