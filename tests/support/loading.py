"""Shorthands for building loaders and comparing their batches."""

import os
import socket
import subprocess
import sys
import textwrap
import threading

import numpy as np
import torch
from ffcv.fields.decoders import IntDecoder
from ffcv.reader import Reader
from ffcv.transforms import Squeeze, ToTensor
from PIL import Image

from ffcv_bridge import Loader, wrap

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def label_steps():
    """Label steps that make a tensor, which Numba cannot type in the stock loader."""
    return [IntDecoder(), ToTensor(), Squeeze()]


def in_python(transform):
    return wrap(transform, compile=False)


def make_loader(dataset, steps, batch_size=8, **arguments):
    arguments = {"num_workers": 2, "seed": 0, "drop_last": False, **arguments}
    pipelines = {"image": steps, "label": label_steps()}
    return Loader(dataset.path, batch_size, pipelines=pipelines, **arguments)


def load_only(path, pipelines, batch_size=12, **arguments):
    """A loader of just these fields."""
    unused = dict.fromkeys(Reader(path).field_names)
    arguments = {"num_workers": 2, "seed": 0, "drop_last": False, **arguments}
    return Loader(path, batch_size, pipelines=unused | pipelines, **arguments)


def first_batch(dataset, steps, batch_size=8, **arguments):
    """The images of the dataset's first samples."""
    with make_loader(dataset, steps, batch_size, **arguments) as loader:
        images, labels = next(iter(loader))
    assert labels.tolist() == list(range(batch_size))
    return images


def collect(batches):
    """Return each sample's image as an array, by its label."""
    return {
        int(label): np.asarray(image)
        for images, labels in batches
        for image, label in zip(images, labels, strict=True)
    }


def list_runs(loader, field="image"):
    return [step.runs for step in loader.explain().steps if step.field == field]


def find_locks(module):
    """Return a module's reentrant locks."""
    locks = [value for value in vars(module).values() if type(value) is type(threading.RLock())]
    assert locks
    return locks


def apply_to_pil(transform, images):
    """What a Dataset would return."""
    return [np.asarray(transform(Image.fromarray(image))) for image in images]


def to_nchw(images):
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


def assert_same(actual, expected):
    """Assert equal type, dtype, shape and values."""
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def start_script(folder, source, *arguments, **environment):
    """Run `source` as a user's script, in a session of its own."""
    script = folder / "train.py"
    if not script.exists():  # Another run may be reading it.
        script.write_text(textwrap.dedent(source))
    return subprocess.Popen(
        [sys.executable, script, *map(str, arguments)],
        cwd=folder,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def run_on_two_ranks(script, *arguments, folder):
    """Return what `script` prints under torchrun."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = "--master-addr=127.0.0.1", f"--master-port={server.getsockname()[1]}"
    launcher = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address
    process = subprocess.Popen(
        [*launcher, script, *map(str, arguments)],
        cwd=folder,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        output, errors = process.communicate(timeout=200)
    finally:
        process.terminate()  # torchrun forwards the signal to the ranks.
    assert process.returncode == 0, errors
    return output


def finish_script(process):
    try:
        output, errors = process.communicate(timeout=220)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output
