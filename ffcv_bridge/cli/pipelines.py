"""Loads the objects that a command names as `file.py:name` or `module:name`."""

import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader

from ffcv_bridge.beton.reading.storage import Storage
from ffcv_bridge.lazy.datasets import is_dataset
from ffcv_bridge.loading.steps import Decode, Joint
from ffcv_bridge.utils.errors import PipelineError, describe_exception

_ROLES = ["mask", "boxes", "labels", "keypoints"]  # A field of such a name joins a `Joint`.
_SYNTAX_REMEDY = "Write file.py:name or module:name."


def load_pipelines(dataset: Path, reference: str) -> dict[str, object]:
    """Return a `pipelines` dict for `file.py:name` or `module:name`."""
    fields = Storage(str(dataset), {}, os_cache=True).fields
    found = _find(reference)
    if isinstance(found, Mapping):
        return dict(found)
    images = [name for name, field in fields.items() if field.holds_images]
    images = images or [name for name, field in fields.items() if field.holds_bytes]
    image = "image" if "image" in fields else next(iter(images or fields))
    steps = {image: [found.image] if isinstance(found, Joint) else found}
    if isinstance(found, Joint):
        roles = [role for role in _ROLES if role in fields]
        roles = roles or ["target"] * ("target" in fields)  # It cannot go with other members.
        steps |= {role: [getattr(found, role)] for role in roles}
        steps |= {"label": [found.labels]} if not roles and "label" in fields else {}
    for name in steps.keys() & {image, "mask"}:
        listed = steps[name] if isinstance(steps[name], list | tuple) else [steps[name]]
        if fields[name].holds_bytes and not any(isinstance(step, Decode) for step in listed):
            steps[name] = [Decode("RGB" if name == image else None), *listed]
    return dict.fromkeys(fields) | steps


def load_dataset(reference: str) -> object:
    """Return the torch Dataset or `DataLoader` for `file.py:name` or `module:name`."""
    if ":" not in reference or os.path.exists(reference):
        raise PipelineError(
            f"{reference} names no Dataset, and no pipeline follows it.",
            remedy="Give a .beton file and then a pipeline, or a Dataset alone. Name either as "
            "file.py:name or module:name.",
        )
    found = _find(reference)
    if not (is_dataset(found) or isinstance(found, DataLoader)):
        raise PipelineError(
            f"{reference} is a {type(found).__name__}, not a Dataset or a DataLoader.",
            remedy="If it is a pipeline, put a .beton file before it.",
        )
    return found


def load_custom_fields(options: list[str]) -> dict[str, type]:
    """Return a `custom_fields` dict for options of the form `NAME=module:Class`."""
    pairs = (option.rpartition("=") for option in options)
    return {name: _find(reference) for name, _, reference in pairs}


def _find(reference: str) -> Any:
    source, _, name = reference.rpartition(":")
    if not (source and name):
        raise PipelineError(f"{reference} names no object.", remedy=_SYNTAX_REMEDY)
    if source.endswith(".py") and not os.path.isfile(source):
        raise PipelineError(f"There is no file {source}.", remedy=_SYNTAX_REMEDY)
    with _running_user_code(f"{source} cannot be imported"):
        module = _import(source)
    if not hasattr(module, name):
        names = [key for key, value in vars(module).items() if _is_own(key, value, module)]
        listed = ", ".join(names[:20]) or "nothing"
        raise PipelineError(f"{source} has no {name}.", remedy=f"It has: {listed}.")
    found = getattr(module, name)
    if inspect.isfunction(found) and not _needs_arguments(found):
        with _running_user_code(f"{name}() failed"):
            found = found()
    if found is None:
        raise PipelineError(f"{reference} gives None.", remedy="Have it hold or return the object.")
    return found


def _import(source: str) -> ModuleType:
    if not source.endswith(".py"):
        sys.path.insert(0, os.getcwd())
        return importlib.import_module(source)
    path = Path(source).absolute()
    sys.path.insert(0, str(path.parent))
    name = f"_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _running_user_code(failure: str) -> Iterator[None]:
    arguments, sys.argv = sys.argv, sys.argv[:1]  # The user's code may parse the command line.
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = filter(_is_users, traceback.extract_tb(error.__traceback__))
        where = next((f" (line {frame.lineno} of {frame.filename})" for frame in frames), "")
        raise PipelineError(f"{failure}: {describe_exception(error)}{where}.") from error
    finally:
        sys.argv = arguments


def _is_users(frame: traceback.FrameSummary) -> bool:
    return not any(part in frame.filename for part in (__file__, "importlib", "contextlib"))


def _is_own(name: str, value: object, module: ModuleType) -> bool:
    is_code = inspect.isfunction(value) or inspect.isclass(value)
    is_imported = inspect.ismodule(value) or (is_code and value.__module__ != module.__name__)
    return not (name.startswith("_") or is_imported)


def _needs_arguments(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False
