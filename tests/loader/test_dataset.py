"""`Dataset` gives what a torchvision dataset would, in torch's `DataLoader` and in trainers."""

import copy
import io
import itertools
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision.transforms as T
from ffcv import fields
from PIL import Image, ImageOps
from support import datasets
from support.datasets import encode, make_noise
from support.loading import assert_same, finish_script, make_loader, run_on_two_ranks, start_script
from support.operations import PairField
from support.releases import is_older
from torch.utils.data import DataLoader

from ffcv_bridge import DataError, Dataset, Loader, PipelineError, write
from ffcv_bridge.beton.reading.storage import Storage
from ffcv_bridge.beton.writing.indexing import write_index

EVALUATE = T.Compose([T.Resize(40), T.CenterCrop(32), T.ToTensor()])


def to_file(save, *arguments):
    save(file := io.BytesIO(), *arguments)
    return np.frombuffer(file.getvalue(), np.uint8)


@pytest.fixture(scope="module")
def records(data):
    """A dataset with a field of each kind, and the values that its samples must have."""
    rows, expected = [], []
    for n in range(4):
        image, photo = make_noise(20, 30 + n), encode(make_noise(60, 70), quality=99)
        mask, stack = Image.fromarray(image).quantize(5), np.ones((n, 3, 2), bool)
        values = {"label": n, "weight": n / 4, "notes": {"text": "é" * n, "boxes": [[n]] * n}}
        values |= {"point": np.full(2, n, "f4"), "tensor": torch.arange(3) * n}
        values |= {"blob": np.arange(n + 1, dtype="u1")}
        files = to_file(mask.save, "PNG"), np.frombuffer(photo, np.uint8)
        arrays = to_file(np.save, stack), to_file(np.savez_compressed, stack)
        rows.append((*values.values(), image, *files, *arrays))
        images = Image.fromarray(image), mask, Image.open(io.BytesIO(photo)).convert("RGB")
        names = "image", "mask", "photo", "npy", "npz"
        expected.append(values | dict(zip(names, (*images, stack, stack), strict=True)))
    types = [fields.IntField(), fields.FloatField(), fields.JSONField()]
    types += [fields.NDArrayField(np.dtype("f4"), (2,)), fields.TorchTensorField(torch.int64, (3,))]
    types += [fields.BytesField(), fields.RGBImageField(), *[fields.BytesField()] * 4]
    types = dict(zip(expected[0], types, strict=True))
    return datasets.write(data.folder / "records.beton", rows, **types), expected


@pytest.mark.parametrize("name", ["mixed", "small_jpeg"])
def test_two_fields_give_a_pil_image_and_a_number(data, name):
    stored = getattr(data, name)

    samples = list(Dataset(stored.path))

    assert {(type(image), type(label)) for image, label in samples} == {(Image.Image, int)}
    assert samples == [(Image.fromarray(it), label) for label, it in enumerate(stored.images)]


@pytest.mark.parametrize("is_indexed", [False, True])
def test_other_files_give_dicts_of_python_values(records, tmp_path, is_indexed):
    path = Path(shutil.copy(records[0], tmp_path))
    if is_indexed:
        write_index(path)

    for actual, expected in zip(Dataset(path), records[1], strict=True):
        assert list(actual) == list(expected)
        for name, value in expected.items():
            assert type(actual[name]) is type(value), name
            if isinstance(value, np.ndarray | torch.Tensor):
                assert_same(actual[name], value)
            else:
                assert actual[name] == value, name


def test_transforms_have_torchvisions_meaning(data):
    image = Image.fromarray(data.photos.images[-1])
    separate = Dataset(data.photos.path, EVALUATE, str)
    joint = Dataset(data.photos.path, transforms=lambda it, label: (ImageOps.mirror(it), -label))

    assert_same(separate[-1][0], EVALUATE(image))
    assert separate[np.int64(23)][1] == "23"
    assert joint[torch.tensor(23)] == (ImageOps.mirror(image), -23)
    separate.transform = ImageOps.flip
    assert separate[23][0] == ImageOps.flip(image)
    with pytest.raises(PipelineError, match="either transforms="):
        Dataset(data.photos.path, EVALUATE, transforms=print)
    with pytest.raises(IndexError, match="has 24 samples"):
        joint[24]


def test_transforms_of_a_dict(records, data):
    path, expected = records

    sample = Dataset(path, EVALUATE, str)[2]
    turned = Dataset(path, transforms=lambda it: [it["image"].rotate(90 * it["label"])])[2]

    assert_same(sample["image"], EVALUATE(expected[2]["image"]))
    assert (sample["label"], sample["mask"]) == ("2", expected[2]["mask"])
    assert turned == [expected[2]["image"].rotate(180)]
    with pytest.raises(PipelineError, match="no field 'label' or 'target'"):
        Dataset(data.arrays, target_transform=str)


def test_the_image_comes_first_in_a_pair(tmp_path):
    types = {"text": fields.JSONField(), "photo": fields.RGBImageField()}
    path = datasets.write(tmp_path / "a.beton", [("a cat", make_noise(4, 5))], **types)

    dataset = Dataset(path, lambda image: image.size)

    assert (dataset[0], dataset.targets, dataset.classes) == (((5, 4), "a cat"), ["a cat"], None)


def test_classes_and_targets_are_image_folders(tmp_path):
    for name in ("dog/0.jpg", "chât/0.jpg", "dog/1.jpg"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(encode(make_noise(8, 8)))
    write(tmp_path / "in", tmp_path / "a.beton")

    dataset = Dataset(tmp_path / "a.beton")

    assert (dataset.classes, dataset.targets) == (["chât", "dog"], [0, 1, 1])


@pytest.mark.parametrize(
    ("label", "field"),
    [(3, fields.IntField()), (to_file(Image.new("L", (2, 2)).save, "PNG"), None)],
)
def test_image_files_come_first_in_a_pair_whatever_their_name(tmp_path, label, field):
    types = {"label": field or fields.BytesField(), "img": fields.BytesField()}
    photo = np.frombuffer(encode(make_noise(4, 5)), np.uint8)
    path = datasets.write(tmp_path / "a.beton", [(label, photo)], **types)

    assert Dataset(path, lambda image: image.size)[0][0] == (5, 4)


def test_samples_follow_changes_to_targets(data):
    dataset = Dataset(data.small.path)

    dataset.targets[0] = 7
    assert [dataset[0][1], dataset[1][1], pickle.loads(pickle.dumps(dataset))[0][1]] == [7, 1, 7]
    dataset.targets = [[number] for number in range(100)]
    dataset.target_transform = lambda target: target.append(0) or target
    assert [dataset[-1][1], dataset[-1][1]] == [[99, 0], [99, 0]]
    del dataset.targets[:50]
    with pytest.raises(PipelineError, match="50 targets for 100 samples"):
        dataset[0]


def test_class_names_are_those_of_the_file_that_was_opened(tmp_path):
    path, image = tmp_path / "a.beton", make_noise(8, 8)
    write([(image, "cat"), (image, "dog")], path)
    dataset, loader = Dataset(path), Loader(path, 2)

    write([(image, "ant"), (image, "bee")], path)

    assert dataset.classes == loader.dataset.classes == ["cat", "dog"]
    assert Dataset(path).classes == ["ant", "bee"]


def test_custom_fields_are_refused_with_a_remedy(data):
    loader = Loader(data.everything, 4, custom_fields={"pair": PairField})

    assert len(loader.dataset) == 24
    for read in (lambda: Dataset(data.everything), lambda: loader.dataset[0]):
        with pytest.raises(PipelineError, match="Use a Loader with custom_fields"):
            read()


def ignore_errors(image):
    try:
        return np.asarray(image)
    except OSError:
        return None


@pytest.mark.parametrize("transform", [None, T.CenterCrop(4), ignore_errors, lambda it: it.size])
@pytest.mark.parametrize("is_indexed", [False, True])
def test_damage_is_a_data_error(data, tmp_path, transform, is_indexed):
    path = Path(shutil.copy(data.photos.path, tmp_path))
    extents = Storage(str(path), {}, os_cache=True).fields["image"].extents
    if is_indexed:
        write_index(path)
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), b"\xff\xd9" * 9, extents.pointers[5] + extents.sizes[5] - 99)
    dataset = Dataset(path, transform)

    for _ in range(2):
        with pytest.raises(DataError, match=r"Sample 5 .* field 'image'"):
            dataset[5]
    assert dataset[6][1] == 6


def test_a_pickle_holds_no_data_and_notices_another_file(data, tmp_path):
    path = shutil.copy(data.photos.path, tmp_path / "a.beton")
    dataset = Dataset(path, EVALUATE)
    first, content = dataset[0], pickle.dumps(dataset)

    assert len(content) < 2000
    assert_same(pickle.loads(content)[0][0], first[0])
    shutil.copy(data.small.path, path)
    for stale in (dataset, pickle.loads(content)):
        with pytest.raises(DataError, match="was changed"):
            stale[0]


def test_samplers_and_a_collate_function(data):
    dataset = Dataset(data.photos.path, T.Resize(20))
    options = {"collate_fn": lambda samples: [label for _, label in samples]}

    batches = DataLoader(dataset, batch_sampler=[[3], [9, 1, 9]], **options)
    endless = DataLoader(dataset, 5, sampler=itertools.cycle(range(24)), **options)

    assert list(batches) == [[3], [9, 1, 9]]
    assert next(itertools.islice(endless, 4, None)) == [20, 21, 22, 23, 0]


def test_a_loader_has_a_dataset(data):
    whole, part = make_loader(data.small, []), make_loader(data.small, [], indices=[7, 3])

    assert whole.dataset.targets == list(range(100))
    assert list(part.dataset) == [(Image.fromarray(data.small.images[n]), n) for n in (7, 3)]
    whole.dataset = "mine"
    assert pickle.loads(pickle.dumps(whole)).dataset == "mine"


@pytest.mark.parametrize("indices", [None, [7, 3]])
@pytest.mark.parametrize("name", ["transform", "target_transform", "transforms", "targets"])
def test_a_loaders_dataset_refuses_what_the_loader_would_ignore(data, indices, name):
    dataset = make_loader(data.small, [], indices=indices).dataset

    with pytest.raises(PipelineError, match=f"would ignore this '{name}'"):
        setattr(dataset, name, str)


def test_only_a_copy_of_a_loaders_dataset_can_change(data):
    dataset = make_loader(data.small, []).dataset
    with pytest.raises(PipelineError, match="function in the label's pipeline"):
        dataset.targets[0] = 7

    own = copy.copy(dataset)
    own.targets[0], own.target_transform = 7, str

    assert (own[0][1], dataset[0][1]) == ("7", 0)


IN_WORKERS = """
    import sys, torch, torchvision.transforms as T
    from torch.utils.data import DataLoader
    from ffcv_bridge import Dataset

    def load(seed, method):
        torch.manual_seed(seed)
        loader = DataLoader(dataset, 8, num_workers=2, multiprocessing_context=method)
        return torch.cat([images for images, _ in loader])

    if __name__ == "__main__":
        dataset = Dataset(sys.argv[1], T.Compose([T.RandomResizedCrop(16), T.ToTensor()]))
        dataset[0]
        first, other, spawned = load(0, "fork"), load(1, "fork"), load(0, "spawn")
        print(len(first.unique(dim=0)) > 56, first.equal(spawned), first.equal(other))
"""


@pytest.mark.slow
def test_draws_in_forked_and_spawned_workers_follow_torchs_seed(data, tmp_path):
    process = start_script(tmp_path, IN_WORKERS, data.copies.path)

    assert finish_script(process) == "True True False\n"


ON_TWO_RANKS = """
import sys, torchvision.transforms as T
from accelerate import Accelerator
from lightning.fabric import Fabric
from torch.utils.data import DataLoader
from ffcv_bridge import Dataset

dataset = Dataset(sys.argv[1], T.ToTensor())
accelerator = Accelerator(cpu=True)
loader = accelerator.prepare(DataLoader(dataset, 7))
gather = lambda it: [n for _, labels in it for n in accelerator.gather_for_metrics(labels).tolist()]
assert gather(loader) == list(range(100))
assert gather(accelerator.skip_first_batches(loader, 2)) == list(range(28, 100))

fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2)
fabric.launch()
own = [n for _, labels in fabric.setup_dataloaders(DataLoader(dataset, 7)) for n in labels.tolist()]
assert own == list(range(fabric.global_rank, 100, 2))
print("done")
"""


@pytest.mark.slow
@pytest.mark.skipif(is_older("accelerate", "0.31"), reason="its skip_first_batches is wrong here")
def test_accelerate_and_fabric_shard_it(data, tmp_path):
    (script := tmp_path / "script.py").write_text(ON_TWO_RANKS)

    assert run_on_two_ranks(script, data.small.path, folder=tmp_path).count("done") == 2
