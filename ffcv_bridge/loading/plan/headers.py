"""Finds the file whose `format` and `info` an image would have in a torch Dataset."""

from ffcv_bridge.adapters.calling.generators import Generators
from ffcv_bridge.beton.reading.files import parse_as_pillow
from ffcv_bridge.beton.reading.headers import HeaderReader
from ffcv_bridge.beton.reading.values import choose_parser
from ffcv_bridge.loading.plan.graph import Step
from ffcv_bridge.loading.runtime.tasks.decoders import ReadFiles


def find_header_reader(step: Step) -> HeaderReader | None:
    """Return the reader for the value of `step`, if that is a decoded file or stems from one.

    Only libraries' operations on PIL images may lie in between. The user's code may have acted on
    the header, and an image that it has turned upright must not get its EXIF orientation back.
    """
    keeps_format = True
    while step.inputs:
        if step.rows:
            are_libraries = (Generators(row.entry.transform).is_library_code for row in step.rows)
            if step.spec.kind != "pil" or not all(are_libraries):
                return None
            keeps_format = False
        elif step.source.spec.kind is None:
            return None
        step = step.source
    reader = step.action
    if not isinstance(reader, ReadFiles) or choose_parser(reader.field) is not parse_as_pillow:
        return None
    return HeaderReader(reader.field, getattr(step.entry.transform, "mode", None), keeps_format)
