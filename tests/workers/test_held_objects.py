"""Objects that a transform holds: shared memory, large arrays, and the loader itself."""

import copy
import mmap
import multiprocessing
import os
import pickle
import threading
from multiprocessing.shared_memory import SharedMemory

import albumentations as A
import lightning
import numpy as np
import psutil
import pytest
import torch
import torchvision.transforms as T
from ffcv.loader import OrderOption
from support.loading import collect, finish_script, list_runs, make_loader, start_script
from torch.utils.data import DistributedSampler, RandomSampler

from ffcv_bridge import DataError, Loader, write


def share_module(_):
    return torch.nn.Linear(1, 1).share_memory().bias.detach()


def share_file(folder):
    return np.memmap(folder / "shared", np.float32, "w+", shape=(4, 4))[::-1, 1]


def share_by_name(_):
    memory = SharedMemory(create=True, size=4)
    memory.unlink()
    return np.frombuffer(mmap.mmap(memory._fd, 4), np.float32)


SHARED = {
    "tensor": lambda _: torch.zeros(3).share_memory_()[1:],
    "large tensor": lambda _: torch.zeros(1 << 16).share_memory_(),
    "parameter": share_module,
    "array of a tensor": lambda _: torch.zeros(1).share_memory_().numpy(),
    "memmap": share_file,
    "SharedMemory": share_by_name,
    "array of an Array": lambda _: np.frombuffer(multiprocessing.RawArray("f", 1), np.float32),
    "anonymous": lambda _: np.frombuffer(mmap.mmap(-1, 4), np.float32),
}


@pytest.mark.parametrize("kind", SHARED)
def test_a_change_to_shared_memory_shows_within_the_epoch(data, tmp_path, kind):
    strength = SHARED[kind](tmp_path)
    strength[0] = 1
    loader = make_loader(data.small, [lambda _: np.array([int(strength[0]), os.getpid()])], 4)

    seen = []
    for values, _ in loader:
        seen.append(values[0])
        strength[0] = 2

    assert (seen[0][0], seen[-1][0]) == (1, 2)
    assert (seen[-1][1] == os.getpid()) == (kind == "anonymous")


def test_shared_memory_stays_shared_inside_a_library_that_we_copy(data):
    class Fill(A.ImageOnlyTransform):
        def apply(self, image, **_):
            return np.full_like(image, int(self.level))

    fill = Fill(p=1)
    fill.level = torch.zeros(()).share_memory_()

    for images, _ in make_loader(data.small, [fill], 4):  # noqa: B007
        fill.level.fill_(7)

    assert images.min() == 7


def test_statistics_in_shared_memory_are_not_compiled_in(data):
    mean = torch.zeros(3).share_memory_()
    loader = make_loader(data.copies, [T.ToTensor(), T.Normalize(mean, 1)], 4)

    for images, _ in loader:  # noqa: B007
        mean[:] = 5

    assert list_runs(loader)[-1] == "python"
    assert images.max() < 0


class Bank:
    """Reads and then overwrites its large arrays."""

    def __init__(self):
        self.array, self.tensor = np.ones((512, 512), np.float32).T, torch.ones(1 << 18)
        self.layer = torch.nn.Linear(512, 512)
        torch.nn.init.ones_(self.layer.weight)

    @torch.no_grad()
    def __call__(self, _):
        parts = self.array, self.tensor, self.layer.weight
        found = np.array([float(part.ravel()[-1]) for part in parts])
        self.array[-1] = self.tensor[-1] = self.layer.weight[-1] = 0
        return found


@pytest.mark.filterwarnings("ignore:.*same sample and seed")
def test_large_arrays_are_as_the_program_left_them_at_each_epoch(data):
    loader = make_loader(data.small, [bank := Bank()], 1, indices=[0], num_workers=1)
    assert [collect(loader)[0].tolist() for _ in range(2)] == [[1, 1, 1]] * 2

    bank.array[-1, -1], bank.tensor[-1] = 2, 3

    assert collect(loader)[0].tolist() == [2, 3, 1]
    assert (bank.array.min(), bank.tensor.min(), bank.layer.weight.min()) == (1, 1, 1)


def test_unchanged_large_arrays_are_neither_copied_nor_sent_again(data):
    class Holder:
        def __init__(self):
            self.parts = [np.ones(1 << 20) for _ in range(4)], torch.ones(1 << 23)

        def __call__(self, _):
            return self.parts[0][3][:1] + self.parts[1][0].item()

    loader = make_loader(data.small, [Holder()])
    list(loader)
    written = psutil.Process().io_counters().write_chars

    assert collect(loader)[0] == 2
    assert psutil.Process().io_counters().write_chars - written < 1 << 20


def test_a_held_memmap_and_a_scratch_tensor_keep_their_abilities(data, tmp_path):
    class Holder:
        def __init__(self):
            self.log, self.scratch = share_file(tmp_path), torch.empty(1 << 16)

        def __call__(self, _):
            self.log.flush()
            return np.array([len(self.scratch.resize_(1 << 18)), os.getpid()])

    ((size, process),) = collect(make_loader(data.small, [Holder()], indices=[0])).values()

    assert size == 1 << 18
    assert process != os.getpid()


def test_shared_tensors_cost_a_worker_no_descriptors(data):
    tensors = [torch.zeros(1).share_memory_() for _ in range(100)]

    def count_descriptors(_):
        # As floats, two workers' large ids would pass for one result, and the step would move here.
        return torch.tensor([len(os.listdir("/proc/self/fd")), os.getpid()]) + tensors[0].long()

    loader = make_loader(data.small, [count_descriptors])

    assert max(collect(loader)[0][0] for _ in range(3)) < 50


@pytest.mark.filterwarnings("ignore:.*same sample and seed")
@pytest.mark.parametrize("holds_iterator", [True, False])
def test_a_transform_can_take_batches_from_another_loader(data, holds_iterator):
    other = make_loader(data.small, [], 1, indices=[7] * 200)
    source = iter(other) if holds_iterator else other

    loader = make_loader(data.small, [lambda _: next(iter(source))[0][0]], indices=range(8))

    assert np.array_equal(collect(loader)[3], data.small.images[7])
    assert "holds another loader" in loader.explain().steps[1].reason


class Box:
    """It pickles, but only the program can unpickle it."""

    def __init__(self, value, process=None):
        assert process in (None, os.getpid())
        self.value = value

    def __reduce__(self):
        return type(self), (self.value, os.getpid())


class UnpicklableBox(Box):
    def __reduce__(self):
        raise TypeError("cannot pickle")

    def __deepcopy__(self, _):
        return self


@pytest.mark.slow
@pytest.mark.parametrize("cls", [Box, UnpicklableBox])
def test_a_step_whose_samples_cannot_reach_a_worker_runs_in_the_main_process(data, cls):
    lock, large = threading.Lock(), np.ones(1 << 20, np.uint8)
    steps = [lambda image: lock and cls(np.array(image)), lambda box: box.value * large[0]]

    images = collect(make_loader(data.small, steps, indices=range(16)))

    np.testing.assert_array_equal(list(images.values()), data.small.images[:16])


class DataModule:
    def __init__(self, dataset):
        self.loader = make_loader(dataset, [self.describe], indices=range(24))
        self.batches = iter(self.loader)

    def describe(self, _):
        loader = getattr(self, "loader", None)
        facts = (
            (len(loader), loader.reader.num_samples, loader.state_dict()["seed"]) if loader else ()
        )
        return np.array([os.getpid(), *facts], np.int64)


@pytest.mark.slow
def test_a_method_of_the_loaders_owner_runs_in_workers_and_can_use_the_loader(data):
    module = DataModule(data.small)

    results = np.stack(list(collect(module.loader).values()))

    assert os.getpid() not in results[:, 0]
    assert results[:, 1:].tolist() == [[3, 100, 0]] * 24


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("owner", ["data module", "model"])
def test_a_method_of_lightnings_objects_runs_in_workers_and_sees_the_epoch(data, owner):
    class Loading:
        def train_dataloader(self):
            self.loader = make_loader(data.small, [self.describe], 50)
            return self.loader

        def describe(self, _):
            return np.array([os.getpid(), self.trainer.current_epoch])

    class Data(Loading, lightning.LightningDataModule):
        pass

    class Model(Loading, lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

        def training_step(self, batch, _):
            self.seen.append(batch[0][0].tolist())
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer, model = lightning.Trainer(accelerator="cpu", max_epochs=3, barebones=True), Model()
    trainer.fit(model, datamodule=Data() if owner == "data module" else None)

    processes, epochs = zip(*model.seen, strict=True)
    assert os.getpid() not in processes
    assert epochs == (0, 0, 1, 1, 2, 2)


def summarise(batches):
    return [(images.tobytes(), labels.tolist()) for images, labels in batches]


COPIES = [copy.copy, copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))]


@pytest.mark.slow
@pytest.mark.parametrize("make_copy", COPIES)
@pytest.mark.parametrize(
    "arguments",
    [
        {"order": OrderOption.QUASI_RANDOM, "os_cache": False},
        {"sampler": RandomSampler(range(100))},
    ],
)
def test_a_copy_of_a_loader_continues_as_the_loader_does(data, make_copy, arguments):
    uncompiled = T.RandomResizedCrop(8, interpolation=T.InterpolationMode.BOX)
    loader = make_loader(data.small, [T.RandomResizedCrop(8), uncompiled], **arguments)
    batches = iter(loader)
    next(batches)
    state, twin = loader.state_dict(), make_copy(loader)
    rest, later = summarise(batches), summarise(loader)
    del loader, batches

    assert twin.state_dict() == state
    assert twin.explain().steps[1].runs == "compiled"
    assert summarise(twin) == later
    twin.load_state_dict(state)
    assert summarise(make_copy(twin)) == rest


def test_a_pickled_loader_holds_no_pixels_and_refuses_another_file(data, tmp_path):
    write([(image, 0) for image in data.paged.images[:9]], tmp_path / "a.beton", raw=True)
    pickled = pickle.dumps(Loader(tmp_path / "a.beton", 2))
    write([(image, 1) for image in data.paged.images[:9]], tmp_path / "a.beton", raw=True)

    assert len(pickled) < 5000
    with pytest.raises(DataError, match="changed or removed"):
        list(pickle.loads(pickled))


SPAWNING = """
    import os, sys
    import torch.multiprocessing, torchvision.transforms as T
    from ffcv.loader import OrderOption
    from ffcv_bridge import Loader

    class DataModule:
        def __init__(self):
            options = {"order": OrderOption.RANDOM, "distributed": True}
            self.loader = Loader(sys.argv[1], 10, pipelines={"image": [self.crop]}, **options)

        def crop(self, image):
            return T.RandomCrop(8)(image)

    def train(_, module):
        os.environ.update(RANK="1", WORLD_SIZE="2")
        labels = [label for _, batch in module.loader for label in batch.flatten().tolist()]
        print(*labels)

    if __name__ == "__main__":
        torch.multiprocessing.spawn(train, [DataModule()])
"""


@pytest.mark.slow
def test_a_loader_can_be_sent_to_a_spawned_rank(data, tmp_path):
    output = finish_script(start_script(tmp_path, SPAWNING, data.small.path))

    assert list(map(int, output.split())) == list(DistributedSampler(range(100), 2, 1))
