"""Recognises FFCV's classes without importing FFCV, which need not be installed."""


def name_ffcv_class(cls: type) -> str | None:
    """Return the name of a class that FFCV defines. A user's subclass of one gives None."""
    return cls.__name__ if str(cls.__module__).startswith("ffcv.") else None


def extends_ffcv(cls: type, *names: str) -> bool:
    """Whether `cls` is one of FFCV's classes with these names, or a subclass of one."""
    return any(name_ffcv_class(base) in names for base in cls.__mro__)
