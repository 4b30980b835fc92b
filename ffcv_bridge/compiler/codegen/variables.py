"""Lowers `Let`. Variables are stored from the end of `frame.values`, out of the parameters' way."""

from dataclasses import replace

from ffcv_bridge.compiler.codegen.dispatch import Scope, lower_reading
from ffcv_bridge.compiler.codegen.image_state import Code, ImageState
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.lowering import lowers
from ffcv_bridge.compiler.kernels.vm.expressions import set_parameters
from ffcv_bridge.compiler.kernels.vm.frame import MAX_VALUES


@lowers(d.Let, is_lazy=True)
def _lower_let(let: d.Let, image: ImageState, scope: Scope) -> Code:
    instructions, after = lower_reading(let.reading, image, scope)
    free = MAX_VALUES - len(let.values)
    if any(len(each.parameters) > free for each in instructions):  # As a nested `Let` has.
        raise d.Declined(f"its variables and parameters are more than {MAX_VALUES} together")
    assignment = set_parameters(scope.salt, (0,) * free + let.values[::-1])
    return [assignment, *instructions], replace(after, size=let.find_size(image.size))
