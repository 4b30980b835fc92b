"""Operations and a field, as FFCV's users write their own."""

from dataclasses import replace

import numpy as np
from ffcv.fields.base import ARG_TYPE, Field
from ffcv.pipeline.allocation_query import AllocationQuery
from ffcv.pipeline.compiler import Compiler
from ffcv.pipeline.operation import Operation


class Add(Operation):
    """Copies to its own buffer, adding `amount`. `jit_mode=None` keeps the incoming mode."""

    def __init__(self, amount, jit_mode):
        super().__init__()
        self.amount, self.jit_mode = amount, jit_mode

    def declare_state_and_memory(self, state):
        jit_mode = state.jit_mode if self.jit_mode is None else self.jit_mode
        return replace(state, jit_mode=jit_mode), AllocationQuery(state.shape, state.dtype)

    def generate_code(self):
        amount = np.uint8(self.amount)

        def add(batch, out):
            out[:] = batch + amount
            return out

        return add


class StampIndex(Operation):
    """Writes each sample's index to its first pixel, in place and in parallel."""

    def declare_state_and_memory(self, state):
        return replace(state, jit_mode=True), None

    def generate_code(self):
        parallel_range = Compiler.get_iterator()

        def stamp(images, _, indices):
            for i in parallel_range(len(images)):
                images[i, 0, 0, 0] = indices[i]
            return images

        stamp.is_parallel = stamp.with_indices = True
        return stamp


class InPython(Operation):
    """Calls `function` on the batch, and keeps the incoming `jit_mode`."""

    def __init__(self, function, jit_mode=False):
        super().__init__()
        self.function, self.jit_mode = function, jit_mode

    def declare_state_and_memory(self, state):
        return state if self.jit_mode is None else replace(state, jit_mode=self.jit_mode), None

    def generate_code(self):
        function = self.function
        return lambda batch, _: function(batch)


class AddSharedDraw(Operation):
    """Adds the same random number to a sample in every pipeline that shares this instance."""

    def declare_state_and_memory(self, state):
        return replace(state, jit_mode=True), None

    def declare_shared_memory(self, state):
        return AllocationQuery((1,), np.dtype("int64"))

    def generate_code_for_shared_state(self):
        def draw(shared):
            for i in range(len(shared)):
                shared[i, 0] = np.random.randint(1, 1000)

        return draw

    def generate_code(self):
        def add(batch, _, shared):
            for i in range(len(batch)):
                batch[i] += shared[i, 0]
            return batch

        return add


class PairDecoder(Operation):
    def declare_state_and_memory(self, state):
        dtype = np.dtype("int32")
        return replace(state, shape=(2,), dtype=dtype), AllocationQuery((2,), dtype)

    def generate_code(self):
        read = self.memory_read

        def decode(indices, out, metadata, storage):
            for row, index in enumerate(indices):
                out[row] = read(metadata[index], storage).view(np.int32)
            return out

        return decode


class PairField(Field):
    metadata_type = np.dtype("<u8")

    @staticmethod
    def from_binary(binary):
        return PairField()

    def to_binary(self):
        return np.zeros(1, ARG_TYPE)[0]

    def encode(self, metadata, pair, malloc):
        metadata[0], memory = malloc(8)
        memory[:] = np.array(pair, np.int32).view(np.uint8)

    def get_decoder_class(self):
        return PairDecoder
