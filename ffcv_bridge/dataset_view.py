"""`loader.dataset`: a loader's samples, which refuse changes that the loader would ignore."""

from typing import Any, NoReturn

from torch.utils.data import Subset

from ffcv_bridge.beton.reading.storage import Storage
from ffcv_bridge.torch_dataset import Dataset
from ffcv_bridge.utils.caching import cached_property
from ffcv_bridge.utils.errors import PipelineError

_PIPELINE = "Change the loader's pipelines instead, or make your own Dataset(loader.fname, ...)."
_REMEDIES = {
    "transform": _PIPELINE,
    "target_transform": _PIPELINE,
    "transforms": _PIPELINE,
    "targets": "Put a function in the label's pipeline, or write the dataset with other labels.",
    "indices": "Assign loader.indices instead.",
}


def _refuse(name: str) -> NoReturn:
    problem = f"A Loader does not read through loader.dataset, so it would ignore this {name!r}."
    raise PipelineError(problem, remedy=_REMEDIES[name])


class _ReadOnly:
    """Refuses the assignments by which programs change what a torch Dataset gives."""

    _is_finished = False

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_finished and name in _REMEDIES:
            _refuse(name)
        super().__setattr__(name, value)


class _ReadOnlyTargets(list[Any]):
    def _refuse_change(self, *arguments: Any, **keywords: Any) -> NoReturn:
        _refuse("targets")

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_change
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class DatasetView(_ReadOnly, Dataset):
    """A `Dataset` without transforms, on a loader's open file. A copy is a plain `Dataset`."""

    def __init__(self, storage: Storage) -> None:
        self._start(storage)
        self.transform = self.target_transform = self.transforms = None
        self._is_finished = True

    @cached_property
    def targets(self) -> list[Any]:
        return _ReadOnlyTargets(self._read_targets())

    def __reduce__(self) -> tuple[Any, ...]:
        state = self.__getstate__()
        state.pop("targets", None)
        return object.__new__, (Dataset,), state


class SubsetView(_ReadOnly, Subset[Any]):
    def __init__(self, dataset: DatasetView, indices: list[int]) -> None:
        super().__init__(dataset, indices)
        self._is_finished = True

    def __reduce__(self) -> tuple[Any, ...]:
        return Subset, (self.dataset, self.indices)
