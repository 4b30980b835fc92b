"""A cached kernel is recompiled if, and only if, something that goes into it has changed."""

import importlib
import pkgutil

import numba
import numpy as np
import pytest

from ffcv_bridge.compiler import kernels
from ffcv_bridge.compiler.ir import batch_mixes
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour import blur, mix_batch, noise
from ffcv_bridge.compiler.kernels.geometry import crops
from ffcv_bridge.compiler.kernels.vm import jit, lanes, viewport
from ffcv_bridge.compiler.kernels.vm.digests import Undigestible, digest_inputs

SETTINGS = object()


def digest_kernels():
    names = [
        found.name for found in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")
    ]
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    return {
        value.function: digest_inputs(value.function)
        for value in values
        if type(value) is jit.Kernel
    }


def list_changed_modules(before):
    after = digest_kernels()
    return {function.__module__ for function in before if before[function] != after[function]}


@pytest.mark.parametrize(
    ("module", "name", "value", "changed"),
    [
        (noise, "_STEPS", 7, noise),
        (mix_batch, "IMAGE_MIX", np.dtype(batch_mixes.IMAGE_MIX.descr[::-1]), mix_batch),
        (lanes, "_add_weighted", lambda builder, total, values, weight: total, blur),
        (viewport.cut_axis, "__code__", viewport.reset_axis.__code__, crops),
    ],
    ids=["a number from ir", "a record from ir", "an intrinsic's code", "a helper"],
)
def test_a_change_renames_only_the_kernels_that_it_reaches(
    monkeypatch, module, name, value, changed
):
    before = digest_kernels()

    monkeypatch.setattr(module, name, value)

    modules = list_changed_modules(before)
    assert changed.__name__ in modules
    assert "ffcv_bridge.compiler.kernels.vm.control" not in modules


def count_steps():
    return d.NORMAL_STEPS


def test_a_constant_that_is_read_from_its_module_is_digested(monkeypatch):
    before = digest_inputs(count_steps)

    monkeypatch.setattr(d, "NORMAL_STEPS", 7)

    assert digest_inputs(count_steps) != before


@pytest.mark.parametrize(("owner", "name"), [(numba.config, "BOUNDSCHECK"), (np, "__version__")])
def test_the_compiler_and_its_settings_are_digested(monkeypatch, owner, name):
    before = digest_inputs(count_steps)

    monkeypatch.setattr(owner, name, "1")

    assert digest_inputs(count_steps) != before


def test_a_function_that_refers_to_an_unknown_object_is_not_cached():
    def read_settings():
        return SETTINGS

    with pytest.raises(Undigestible):
        digest_inputs(read_settings)
    assert jit.find_function(read_settings).entry is None
    assert jit.find_function(count_steps).entry is not None
