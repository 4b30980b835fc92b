"""`compile(dataset)` passes for the Dataset, and gives its batches under all of torch's options."""

import copy
import io
import itertools
import pickle
import random
from collections.abc import Iterable, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torchvision.transforms as T
from PIL import Image, ImageOps
from support.loading import finish_script, start_script
from support.torch_loading import (
    Mapped,
    assert_same_batches,
    is_in_block,
    list_jpegs,
    open_photos,
    read_epochs,
)
from support.tracing import assert_equal, is_lazy, list_inner, read_summary
from torch.utils import data
from torchvision.datasets import ImageFolder

from ffcv_bridge import Loader, PipelineError, compile
from ffcv_bridge.lazy.batches import fetch

STEPS = T.Compose(
    [T.RandomResizedCrop(64), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(0.5, 0.25)]
)
WORKERS = pytest.mark.parametrize("num_workers", [0, 2])


@pytest.fixture
def photos(tmp_path):
    for number, file in enumerate(list_jpegs()):
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        (tmp_path / "ab"[number % 2] / f"{number}.jpg").write_bytes(file)
    return ImageFolder(tmp_path, STEPS)


class Stream(data.IterableDataset):
    def __init__(self, buffer_size=1):
        self.files = list_jpegs()
        self.buffer_size = buffer_size

    def __iter__(self):
        worker, buffer = data.get_worker_info(), []
        for file in self.files[worker.id :: worker.num_workers] if worker else self.files:
            buffer.append(STEPS(Image.open(io.BytesIO(file))))
            if len(buffer) == self.buffer_size:
                yield buffer.pop(random.randrange(len(buffer)))
        yield from buffer


def test_it_passes_for_the_dataset(photos):
    compiled = compile(photos)

    assert isinstance(compiled, ImageFolder)
    assert type(compiled) == ImageFolder  # noqa: E721
    assert (len(compiled), compiled.classes, vars(compiled)) == (12, ["a", "b"], vars(photos))
    assert not isinstance(compiled, Iterable)
    assert not isinstance(compile(Stream()), Sized)
    assert not hasattr(compiled, "__getitems__")
    assert compile(compiled) is compiled
    assert len(list(compiled)) == 12


def test_changes_to_either_object_hold(photos):
    compiled = compile(photos)
    photos.transform = T.Resize((5, 7))
    compiled.target_transform = str

    for dataset in (photos, compiled):
        assert (dataset[0][0].size, dataset[0][1]) == ((7, 5), "0")
    del compiled.classes
    assert not hasattr(photos, "classes")


def test_the_datasets_class_sees_nothing_of_it():
    events = []

    class Watchful:
        __slots__ = ("epoch",)

        def __init_subclass__(cls):
            events.append("subclass")

        def __del__(self):
            events.append("deleted")

        def __getitem__(self, index):
            return self.epoch

        def set_epoch(self, epoch):
            self.epoch = epoch

    dataset = Watchful()
    compile(dataset).set_epoch(4)

    assert (compile(dataset)[0], events) == (4, [])


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))]
)
def test_a_copy_is_compiled_and_apart(photos, clone):
    other = clone(compile(photos))
    other.transform = None

    assert compile(other) is other
    assert photos.transform is STEPS


def test_outside_a_loader_samples_are_real(photos):
    assert type(compile(photos)[0][0]) is torch.Tensor
    assert type(next(iter(compile(Stream())))) is torch.Tensor
    assert not is_lazy(compile(open_photos(ImageOps.invert))[0])


@pytest.mark.parametrize("value", [[T.ToTensor()], "photos", data.DataLoader([1])])
def test_other_things_are_refused(value):
    with pytest.raises(TypeError, match="takes a Dataset, a transform or a function"):
        compile(value)


def reseed(worker):
    torch.manual_seed(worker)
    data.get_worker_info().dataset.target_transform = float


OPTIONS = {
    "no workers": {"shuffle": True},
    "fresh workers": {"num_workers": 2, "shuffle": True},
    "persistent": {"num_workers": 2, "persistent_workers": True, "shuffle": True},
    "worker_init_fn": {"num_workers": 2, "worker_init_fn": reseed},
    "no batches": {"num_workers": 1, "batch_size": None},
    "batch sampler": {"num_workers": 1, "batch_size": 1, "batch_sampler": [[3, 3, 1], [0]]},
    "weights": {"num_workers": 1, "sampler": data.WeightedRandomSampler(range(12), 9)},
    "far ahead": {"num_workers": 1, "batch_size": 1, "prefetch_factor": 100},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_batches_are_the_same(photos, options):
    assert_same_batches(photos, epochs=2, **options)


@pytest.mark.slow
@pytest.mark.parametrize("context", ["spawn", "forkserver"])
def test_workers_need_not_be_forked(photos, context):
    expected = read_epochs(photos, num_workers=1)
    actual = read_epochs(compile(photos), num_workers=1, multiprocessing_context=context)

    assert_equal(actual, expected)
    assert all(is_in_block(images) for images, _ in actual)


def test_batches_can_be_pinned(photos, monkeypatch):
    """torch then receives the batches on a thread of its own, and copies them."""
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor.clone())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    if accelerator := getattr(torch, "accelerator", None):
        monkeypatch.setattr(accelerator, "is_available", lambda: True)
        monkeypatch.setattr(accelerator, "current_accelerator", lambda: torch.device("cuda"))
        monkeypatch.setattr(accelerator, "current_device_index", lambda: 0)
        monkeypatch.setattr(accelerator, "set_device_index", lambda _: None)

    batches = assert_same_batches(photos, num_workers=2, pin_memory=True)

    assert not any(is_in_block(images) for images, _ in batches)


def test_a_subclass_of_the_loader_with_an_endless_sampler(photos):
    class Endless(data.DataLoader):
        def __init__(self, dataset, batch_size):
            sampler = itertools.cycle(data.BatchSampler(range(12), batch_size, False))
            super().__init__(dataset, batch_sampler=sampler, num_workers=2)
            self.batches = super().__iter__()

        def __iter__(self):
            return itertools.islice(self.batches, 5)

    assert_same_batches(photos, epochs=3, loader_class=Endless)


WRAPPERS = {
    "subset": lambda it: data.Subset(it, [5, 1, 7, 2, 2]),
    "concatenation": lambda it: it + it,
    "stack": lambda it: data.StackDataset(first=it, second=it),
    "own": lambda it: Mapped(it, lambda sample: sample[0].flip(-1).clamp(0, 1)),
}


@WORKERS
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_wrappers_work_inside_and_outside(photos, wrap, num_workers):
    expected = assert_same_batches(wrap(photos), num_workers=num_workers)

    assert_equal(read_epochs(wrap(compile(photos)), num_workers=num_workers), expected)


def test_a_dataset_beside_a_compiled_one_is_not_compiled():
    dataset = open_photos(lambda image: is_lazy(image.convert("RGB")), count=2)

    (batch,) = data.DataLoader(compile(dataset) + dataset, 4)

    assert batch.tolist() == [True, True, False, False]


@WORKERS
@pytest.mark.parametrize("buffer_size", [1, 5])
@pytest.mark.parametrize("batch_size", [None, 4])
def test_streams(buffer_size, batch_size, num_workers):
    assert_same_batches(Stream(buffer_size), batch_size=batch_size, num_workers=num_workers)


@WORKERS
def test_a_loader_inside_a_dataset(photos, num_workers):
    class Rebatched(data.IterableDataset):
        def __iter__(self):
            return (images[:2] for images, _ in data.DataLoader(compile(photos), 3))

    assert_same_batches(Rebatched(), batch_size=2, num_workers=num_workers)


@WORKERS
def test_tasks_of_a_thread_pool_are_compiled_and_give_real_values(num_workers):
    def shrink(file):
        image = Image.open(io.BytesIO(file)).resize((9, 9))
        return image, is_lazy(image)

    def load(files):
        with ThreadPoolExecutor(2) as pool:
            images, were_lazy = zip(*pool.map(shrink, files), strict=True)
        return images, all(were_lazy), any(map(is_lazy, images))

    dataset = Mapped([list_jpegs()], load)
    ((images, *answers),) = read_epochs(compile(dataset), batch_size=None, num_workers=num_workers)

    assert answers == [True, False]
    assert_equal(tuple(images), dataset[0][0])


def pad(rows):
    batch = torch.zeros(len(rows), 3, 80, 100)
    for place, row in zip(batch, rows, strict=True):
        place[:, : row.shape[1], : row.shape[2]].copy_(row)
    return batch


def mix(rows):
    batch = data.default_collate([T.functional.center_crop(row, 40) for row in rows])
    return batch.mul_(0.5).add_(batch.flip(0))


@dataclass
class Batch:
    rows: list

    def __eq__(self, other):
        assert_equal(self.rows, other.rows)
        return True


def stack_some_real(rows):
    rows = [T.functional.center_crop(row, 40) for row in rows]
    rows[1][:, 3:9, 2] = 7
    return torch.stack(rows), torch.stack([row.permute(1, 2, 0) for row in rows])


COLLATIONS = {
    "lists": list,
    "padding": pad,
    "mixing": mix,
    "objects": Batch,
    "arrays": lambda rows: [row.numpy() for row in rows],
    "some real": stack_some_real,
}


@WORKERS
@pytest.mark.parametrize("collate", COLLATIONS.values(), ids=COLLATIONS)
def test_any_collation_gives_plain_values(collate, num_workers):
    assert_same_batches(open_photos(T.ToTensor()), collate_fn=collate, num_workers=num_workers)


@WORKERS
def test_the_collation_is_compiled_too(num_workers):
    def collate(files):
        images = [Image.open(io.BytesIO(file)).resize((9, 9)) for file in files]
        return all(map(is_lazy, images)), images

    loader = data.DataLoader(
        compile(Mapped(list_jpegs(), bytes)), 12, collate_fn=collate, num_workers=num_workers
    )
    ((were_lazy, images),) = loader

    assert were_lazy
    assert_equal(images, collate(list_jpegs())[1])


@WORKERS
def test_errors_are_the_datasets(num_workers):
    with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
        read_epochs(compile(open_photos(T.ToTensor())), num_workers=0)
    with pytest.raises(ZeroDivisionError):
        read_epochs(compile(open_photos(lambda image: 1 // 0)), num_workers=num_workers)


def test_a_batch_that_cannot_be_pickled_raises_instead_of_hanging():
    with pytest.raises((AttributeError, pickle.PicklingError), match="lambda"):
        read_epochs(compile(Mapped([1], lambda _: lambda: 0)), num_workers=1, collate_fn=list)


FRAME = np.zeros((100, 100, 3), np.uint8)


def crop_twice(file):
    image = Image.open(io.BytesIO(file)).resize((100, 100))
    return [image.crop((0, 0, 9, 9)), image.crop((1, 1, 9, 9))]


HOLDERS = {
    "samples": Mapped([FRAME] * 10, lambda frame: [Image.fromarray(frame)]),
    "frames": Mapped([[FRAME] * 10], lambda frames: list(map(Image.fromarray, frames))),
    "shared steps": Mapped(list_jpegs(5), crop_twice),
}


@pytest.mark.parametrize("dataset", HOLDERS.values(), ids=HOLDERS)
def test_lazy_values_do_not_hold_unlimited_memory(dataset, monkeypatch):
    def count_lazy(rows):
        return sum(map(is_lazy, itertools.chain(*rows)))

    loader = data.DataLoader(compile(dataset), 10, collate_fn=count_lazy)
    assert list(loader) == [10]

    monkeypatch.setattr(fetch, "_MAX_SOURCE_BYTES", 100_000)

    assert next(iter(loader)) <= 4


def test_its_methods_pickle_and_its_class_makes_more(photos):
    compiled = compile(photos)
    other = type(compiled)(photos.root)

    assert pickle.loads(pickle.dumps(compiled.find_classes))(photos.root)[0] == ["a", "b"]
    assert compile(other) is other
    assert type(compiled).make_dataset is ImageFolder.make_dataset


def test_what_a_dataset_keeps_does_not_stay_lazy():
    kept = []
    dataset = open_photos(lambda image: kept.append(image.resize((9, 9))) or 0)

    read_epochs(compile(dataset))

    assert list(map(is_lazy, kept)) == [False] * 8 + [True] * 4


def test_explain_names_what_is_compiled_and_what_makes_pixels():
    seen = []

    def load(image):
        seen.append(image)
        return STEPS(image), image.getpixel((0, 0))

    state = torch.get_rng_state()
    plan = compile(open_photos(load)).explain()

    assert ("RandomResizedCrop", "compiled") in list_inner(plan)
    assert "Image.getpixel" in read_summary(plan)[1]
    assert not seen
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_the_next_epochs_workers_check_and_load_nothing_again(tmp_path, context):
    script = """
        import sys
        import torchvision.transforms as T
        from PIL import Image
        from torch.utils.data import DataLoader
        from ffcv_bridge import compile
        from ffcv_bridge.compiler.kernels.vm.functions import list_loaded
        from ffcv_bridge.lazy.checks import verdicts

        class Counting:
            def __len__(self):
                return 1

            def __getitem__(self, index):
                before = len(verdicts), len(list_loaded())
                T.ToTensor()(Image.effect_noise((50, 50), 9).resize((9, 9))).sum()
                return len(verdicts) > before[0], len(list_loaded()) > before[1]

        if __name__ == "__main__":
            options = {"num_workers": 1, "multiprocessing_context": sys.argv[1]}
            loader = DataLoader(compile(Counting()), None, **options)
            print(*loader, *loader)
    """
    output = finish_script(start_script(tmp_path, script, context))

    assert output.strip() == f"[True, True] [False, {context == 'spawn'}]"


def test_a_loader_points_to_compile(photos):
    with pytest.raises(PipelineError, match=r"not a ImageFolder.*compile\(dataset\)"):
        Loader(photos, 4)
