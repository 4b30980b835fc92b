"""The result of `wrap` as an FFCV operation, which also works in the stock loader."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from ffcv.pipeline.allocation_query import AllocationQuery
from ffcv.pipeline.compiler import Compiler
from ffcv.pipeline.operation import Operation
from ffcv.pipeline.state import State

from ffcv_bridge.compiler.ir.samples import guess_layout
from ffcv_bridge.compiler.ir.spec import Array, OutputFormat, SampleSpec, Tensor
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.entries import Options, WrappedTransform
from ffcv_bridge.loading.plan.parse.specs import PipelineSpec
from ffcv_bridge.loading.plan.passes import make_plan, make_schedule
from ffcv_bridge.loading.plan.probing import SAMPLES, Prober
from ffcv_bridge.loading.runtime.batch import InFlightBatch
from ffcv_bridge.loading.runtime.interpreter import Interpreter
from ffcv_bridge.loading.runtime.resources import Resources
from ffcv_bridge.loading.runtime.tasks.arrange import TakeInput
from ffcv_bridge.utils.cores import count_cores
from ffcv_bridge.utils.errors import PipelineError, TransformError


class Wrapped(WrappedTransform, Operation):
    """Our `Loader` reads `transform` and `options`. The methods are for the stock loader."""

    def __init__(self, transform: object, options: Options) -> None:
        super().__init__(transform, options)
        self._interpreters: dict[object, Interpreter] = {}
        self._context: Context | None = None

    def declare_state_and_memory(
        self, previous_state: State
    ) -> tuple[State, AllocationQuery | None]:
        """Plan again. FFCV calls this at each epoch, so changed settings take effect then."""
        result = self._plan(previous_state).schedule.outputs[0].spec
        if result.kind is None:
            return replace(previous_state, jit_mode=False), None
        state = State(False, result.device, result.shape, result.dtype)
        return state, AllocationQuery(result.shape, result.dtype, result.device)

    def generate_code(self) -> Callable[[Any, Any], object]:
        def apply_wrapped(batch: Any, destination: object) -> object:
            device = batch.device if isinstance(batch, torch.Tensor) else torch.device("cpu")
            state = State(False, device, batch.shape[1:], batch.dtype)
            interpreter = self._interpreters.get(_summarise(state)) or self._plan(state)
            declared = interpreter.schedule.outputs[0].spec
            return self._store(self._run(interpreter, batch), destination, declared)

        return apply_wrapped

    def _plan(self, state: State) -> Interpreter:
        if self._context is None or self._context.resources.process != os.getpid():
            resources = Resources(min(Compiler.num_threads, count_cores()), 0)
            self._context = Context(Prober(resources, SAMPLES), compile=True)
        pipeline = PipelineSpec("wrap()", TakeInput(_read_state(state)), [self])
        graph = make_plan({"wrap()": pipeline}, self._context)
        if isinstance(graph.outputs[0], tuple):
            raise PipelineError(
                "Views needs ffcv_bridge.Loader.", remedy="Use it instead of ffcv.Loader."
            )
        interpreter = self._interpreters[_summarise(state)] = Interpreter(make_schedule(graph))
        return interpreter

    def _run(self, interpreter: Interpreter, value: Any) -> Any:
        assert self._context is not None
        keys = torch.randint(1 << 62, (len(value),)).numpy().view(np.uint64)
        batch = InFlightBatch(np.arange(len(value)), keys, self._context.resources)
        batch.values[TakeInput] = value
        return interpreter.run(batch)[0]

    def _store(self, result: Any, destination: Any, declared: SampleSpec) -> object:
        if destination is None:
            return result
        if result.shape != destination.shape:
            raise TransformError(
                f"{self!r} returned a batch of shape {tuple(result.shape)} after declaring "
                f"{tuple(destination.shape)}.",
                remedy="Make it return one size.",
            )
        if declared.layout == "chw" and declared.output.torch_image == "channels_last":
            destination = destination.view(result.movedim(1, 3).shape).movedim(3, 1)
        destination[...] = result
        return destination


def _summarise(state: State) -> tuple[object, ...]:
    return tuple(map(int, state.shape)), str(state.dtype), str(state.device)


def _read_state(state: State) -> SampleSpec:
    """Convert FFCV's `State` to a sample spec. It has no layout, so guess that from the shape."""
    shape = tuple(map(int, state.shape))
    device = torch.device(state.device)
    is_tensor = isinstance(state.dtype, torch.dtype) or device.type != "cpu"
    container = Tensor(device) if is_tensor else Array()
    layout = guess_layout(shape, "chw" if is_tensor else "hwc")
    spec = SampleSpec(layout=layout, shape=shape, is_batch=True).take_type(container, state.dtype)
    axes = "channels_last" if is_tensor and layout == "chw" else spec.axes
    is_guessed = len(shape) != 3 or 3 not in (shape[0], shape[2])
    return replace(spec, output=OutputFormat(container, axes, is_guessed=is_guessed))
