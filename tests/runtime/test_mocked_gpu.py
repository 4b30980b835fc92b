"""Pinning and the choice of a GPU, with torch's `meta` device and mocks in place of CUDA."""

import contextlib
import os
import threading
from types import SimpleNamespace

import pytest
import torch
import torchvision.transforms as T
from ffcv import transforms as F
from ffcv.pipeline import PipelineSpec
from support.loading import in_python, load_only, make_loader
from support.operations import InPython

from ffcv_bridge.loading.runtime import pinning
from ffcv_bridge.loading.workers.buffers import Buffers, allocating_for_upload


@pytest.fixture
def cuda(monkeypatch):
    """Sends copies to `meta` down the path for CUDA, and records what is pinned and copied."""
    record = SimpleNamespace(pinned={}, copies=0)
    send, move = pinning.Uploads.send, torch.Tensor.to

    def send_to_cuda(self, tensor, device, buffers):
        return send(
            self, tensor, torch.device("cuda") if device.type == "meta" else device, buffers
        )

    def move_to_meta(tensor, *arguments, **keywords):
        is_upload = arguments == (torch.device("cuda"),)
        return move(tensor, "meta") if is_upload else move(tensor, *arguments, **keywords)

    def register(address, size, flags):
        record.pinned[address] = range(address, address + size)
        return 0

    def copy_to_pinned(tensor):
        record.copies += 1
        return tensor

    event = SimpleNamespace(query=lambda: True, synchronize=lambda: None)
    stream = SimpleNamespace(record_event=lambda: event)
    runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=record.pinned.pop)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(pinning.Uploads, "send", send_to_cuda)
    monkeypatch.setattr(torch.Tensor, "to", move_to_meta)
    monkeypatch.setattr(torch.Tensor, "pin_memory", copy_to_pinned)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    return record


@pytest.mark.parametrize(
    "build",
    [
        lambda: [T.RandomVerticalFlip(), T.ToTensor()],
        lambda: [in_python(T.ToTensor())],
        lambda: [F.RandomHorizontalFlip(), F.ToTensor(), F.ToTorchImage(channels_last=False)],
    ],
    ids=["compiled", "python", "ffcv"],
)
def test_uploads_come_from_pinned_blocks_that_the_user_never_gets(data, cuda, build):
    enlarge = T.Resize((300, 300))  # Small batches are not worth pinning.
    on_host = PipelineSpec("image", transforms=[enlarge, *build()])
    pipelines = {"image": [enlarge, *build(), F.ToDevice("meta")], "on_host": on_host}

    with load_only(data.small.path, pipelines, 4) as loader:
        batches = iter(loader)
        copies_while_planning = cuda.copies
        for uploaded, images in batches:
            assert uploaded.is_meta
            assert cuda.pinned
            assert not any(images.data_ptr() in block for block in cuda.pinned.copy().values())

    assert cuda.copies == copies_while_planning


def test_a_block_for_uploads_stays_out_of_a_forked_child():
    pool = Buffers(max_spare=2)
    with allocating_for_upload():
        upload = pool.take_bytes(100)
    ordinary = pool.take_bytes(100)
    upload[:] = 1
    ordinary[:] = 2

    if not (child := os.fork()):
        os._exit(int(upload[0] + ordinary[0]))

    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    assert upload[0] == 1


def test_to_device_takes_the_gpu_that_is_current_at_each_epoch(data, monkeypatch):
    empty, gpus = torch.empty, ["cpu"]

    def empty_on_current_gpu(*arguments, device=None, **keywords):
        return empty(*arguments, device=gpus[-1] if device == "cuda" else device, **keywords)

    monkeypatch.setattr(torch, "empty", empty_on_current_gpu)
    loader = make_loader(data.small, [T.ToTensor(), F.ToDevice("cuda")])
    first, _ = next(iter(loader))
    gpus.append("meta")
    second, _ = next(iter(loader))

    assert (first.device.type, second.device.type) == ("cpu", "meta")


@pytest.mark.parametrize("index", [0, 3])
def test_an_operation_runs_with_the_programs_current_gpu(data, monkeypatch, index):
    current, seen = threading.local(), set()

    def note_gpu(batch):
        seen.add(getattr(current, "index", "never selected"))
        return batch

    loader = make_loader(data.small, [F.ToTensor(), InPython(note_gpu)])
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: index)
    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: setattr(current, "index", gpu))
    with contextlib.closing(iter(loader)) as batches:
        list(batches)

    assert seen == {index or "never selected"}
