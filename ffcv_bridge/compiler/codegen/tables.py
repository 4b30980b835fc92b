"""Replaces library functions in a program's parts by the look-up tables that they amount to."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby

import torch

from ffcv_bridge.compiler.codegen.builder import ProgramBuilder, ProgramPart
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.lowering import PixelFormat


def tabulate(parts: tuple[ProgramPart, ...], pixels: PixelFormat) -> Iterator[ProgramPart]:
    """Yield equivalent parts. A worker can then lower them without importing their library."""
    builder = ProgramBuilder.start(pixels)
    for is_table, group in groupby(parts, _is_table):
        run = list(group)
        image = builder.image
        alone = None
        if is_table and image.dtype == torch.uint8 and not builder.paints:
            alone = ProgramBuilder.start(PixelFormat(image.pixels.channels))
        for part in run:
            builder = builder.add(*part)
            alone = alone and alone.add(*part)
        if alone and (table := alone.image.table):
            yield run[-1]._replace(reading=(d.LookUpTable(partial(_look_up, table.values)),))
        else:
            yield from run


def _is_table(part: ProgramPart) -> bool:
    return all(type(description) is d.LookUpTable for description in part.reading)


def _look_up(table: torch.Tensor, image: torch.Tensor) -> torch.Tensor:
    return table[0][image.long(), torch.arange(table.shape[2], device=table.device)]
