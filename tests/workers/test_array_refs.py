"""Arrays come out of a shared buffer as they went in."""

import numpy as np
import pytest

from ffcv_bridge.loading.workers.array_refs import ArrayRef, put, take

VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize("array", [VALUES, VALUES.T, VALUES[:, ::-1], np.array(7, np.int16)])
@pytest.mark.parametrize("start", [8, 9])
@pytest.mark.parametrize(
    "nest", [lambda array: array, lambda array: {"image": array}], ids=["bare", "nested"]
)
def test_an_array_is_written_inside_its_slot_and_aligned(array, start, nest):
    memory = np.full(128, 255, np.uint8)

    stored = put(nest(array), memory, [(start, 112)])

    ref = stored if type(stored) is ArrayRef else stored["image"]
    assert ref.offset % array.itemsize == 0
    np.testing.assert_array_equal(take(ref, memory), array, strict=True)
    assert (np.delete(memory, slice(start, 112)) == 255).all()


@pytest.mark.parametrize("array", [VALUES, np.zeros((0, 4)), np.array([None])])
def test_an_array_that_is_too_large_or_holds_no_numbers_stays_out_of_the_buffer(array):
    memory = np.full(128, 255, np.uint8)

    stored = put(array, memory, [(0, VALUES.nbytes - 1)])

    np.testing.assert_array_equal(stored, array, strict=True)
    assert (memory == 255).all()
