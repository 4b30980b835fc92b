"""Batches leave a worker in blocks that are reused, and belong to whoever received them."""

import gc
import multiprocessing
import os
import signal

import numpy as np
import psutil
import pytest
import torch
from support.torch_loading import Mapped, assert_same_batches, is_in_block, list_blocks, read_epochs
from torch.utils.data import DataLoader
from torchvision import tv_tensors

from ffcv_bridge import compile

SIZE = 10_000


def fill(number):
    return torch.full((SIZE,), float(number))


def make_loader(count=200, load=fill, **arguments):
    return DataLoader(compile(Mapped(range(count), load)), 2, num_workers=1, **arguments)


def assert_holds(batch, number):
    assert torch.equal(batch, torch.stack([fill(2 * number), fill(2 * number + 1)]))


@pytest.fixture
def new_blocks():
    """Returns the blocks that this process has mapped since the test began."""
    gc.collect()
    before = list_blocks()
    return lambda: list_blocks() - before


def test_a_few_blocks_serve_all_epochs(new_blocks):
    loader, seen = make_loader(persistent_workers=True), set()
    for _ in range(3):
        for number, batch in enumerate(loader):
            assert_holds(batch, number)
            assert is_in_block(batch)
            seen |= new_blocks()

    assert len(seen) < 20  # Of 300 batches.


@pytest.mark.parametrize(
    "keep", [lambda it: it, lambda it: it.numpy()[:], lambda it: it.untyped_storage()]
)
def test_whatever_refers_to_a_batch_keeps_it(keep):
    kept = [keep(batch) for batch in make_loader()]
    gc.collect()

    for number, value in enumerate(kept):
        is_storage = isinstance(value, torch.UntypedStorage)
        batch = torch.empty(0).set_(value).view(2, -1) if is_storage else torch.as_tensor(value)
        assert_holds(batch, number)


def test_a_kept_tensor_holds_no_other(new_blocks):
    loader = make_loader(20, lambda number: (fill(number), -fill(number), number))

    kept = [(first, labels) for first, _, labels in loader]
    gc.collect()

    assert len(new_blocks()) == len(kept)


def test_breaks_leave_nothing(new_blocks):
    loader = make_loader()
    next(iter(loader))
    descriptors = psutil.Process().num_fds()

    for _ in range(10):
        next(iter(loader))
    gc.collect()

    assert not new_blocks()
    assert psutil.Process().num_fds() <= descriptors


def test_a_worker_drops_the_blocks_of_a_burst(new_blocks):
    loader = make_loader(persistent_workers=True)
    kept = list(loader)
    assert len(new_blocks()) == len(kept)
    del kept

    for _ in loader:
        pass

    assert len(new_blocks()) < 10


def test_a_killed_worker_leaks_nothing_and_spoils_no_batch(new_blocks):
    batches = iter(make_loader(load=lambda number: (fill(number), os.getpid())))
    first, pids = next(batches)

    with pytest.raises(RuntimeError, match="DataLoader worker"):  # noqa: PT012
        os.kill(int(pids[0]), signal.SIGKILL)
        list(batches)
    del batches
    gc.collect()

    assert_holds(first, 0)
    assert len(new_blocks()) == 1


def test_a_forked_child_keeps_its_batch():
    context = multiprocessing.get_context("fork")
    batches, is_over = iter(make_loader()), context.Event()

    def check_later(batch):
        is_over.wait()
        assert_holds(batch, 0)

    child = context.Process(target=check_later, args=(next(batches),))
    child.start()
    for _ in batches:
        pass
    is_over.set()
    child.join()

    assert child.exitcode == 0


def make_oddities(number):
    values = torch.arange(3.0 * SIZE).view(3, 100, -1) + number
    return {
        "whole": values,
        "view": values[1, ::2],
        "again": values,
        "transposed": values.clone().mT,
        "half": values.half(),
        "mask": tv_tensors.Mask(values.long()),
        "flags": values > 5,
        "empty": values[:0].clone(),
        "scalar": torch.tensor(number),
        "array": values.numpy().astype("i4"),
        "big-endian": values.numpy().astype(">i4"),
        "fortran": np.asfortranarray(values),
    }


def test_tensors_keep_their_class_strides_and_aliases():
    dataset = Mapped(range(3), make_oddities)

    batch, *_ = assert_same_batches(
        dataset, has_images=False, batch_size=None, collate_fn=dict, num_workers=1
    )

    assert all(is_in_block(batch[name]) for name in ("whole", "view", "mask"))
    assert not is_in_block(batch["array"])  # Otherwise it would be shared with forks.
    assert batch["transposed"].stride() == make_oddities(0)["transposed"].stride()
    batch["whole"].zero_()
    assert not batch["view"].any()
    assert batch["again"] is batch["whole"]


def test_sparse_tensors_and_gradients_arrive():
    dataset = compile(Mapped([1], lambda it: (fill(it).to_sparse(), fill(it).requires_grad_())))

    ((sparse, leaf),) = read_epochs(dataset, batch_size=None, num_workers=1)

    assert torch.equal(sparse.to_dense(), leaf)
    assert leaf.requires_grad


def test_rows_of_a_large_tensor_do_not_copy_it():
    table = torch.rand(100, SIZE)

    batches = assert_same_batches(
        Mapped(table, torch.detach), has_images=False, collate_fn=list, num_workers=1
    )

    assert len({row.untyped_storage().data_ptr() for rows in batches for row in rows}) == 1


def test_a_batch_that_the_worker_keeps_and_sends_again():
    kept = []

    def collate(rows):
        kept.append(torch.utils.data.default_collate(rows))
        return kept[0]

    batches = make_loader(20, collate_fn=collate)

    for batch in [*batches]:
        assert_holds(batch, 0)


def test_more_tensors_than_the_socket_has_room_for():
    dataset = compile(Mapped(range(400), fill))

    (rows,) = read_epochs(dataset, batch_size=400, collate_fn=list, num_workers=1)

    assert [int(row[-1]) for row in rows] == list(range(400))


@pytest.mark.parametrize("size", [10, SIZE])
def test_sharing_a_batch_leaves_its_arrays_valid(size):
    arrays, kept = [], []
    for batch in make_loader(40, lambda number: fill(number)[:size]):
        arrays.append(batch.numpy())
        kept.append(batch.share_memory_())

    assert [array[0, -1] for array in arrays] == list(range(0, 40, 2))


def test_a_loader_with_workers_inside_a_dataset_uses_blocks():
    class Outer(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from make_loader(8)

    assert all(map(is_in_block, DataLoader(Outer(), None)))


def test_a_workers_collections_leave_its_inherited_objects_alone():
    """A collection writes to each object that it visits, so the worker would copy their pages."""
    inherited = [[number] for number in range(10)]

    def is_visited(_):
        return any(value is inherited for value in gc.get_objects())

    first, *_, last = make_loader(6, is_visited)

    assert (first.tolist(), last.tolist()) == ([True, True], [False, False])
    assert is_visited(None)
