"""The exceptions that a loader raises."""


class PipelineError(ValueError):
    """A pipeline that cannot work. Raised before any batch is loaded."""


class TransformError(RuntimeError):
    """A step failed while loading. If it raised an exception, that is the `__cause__`."""


class DataError(RuntimeError):
    """The dataset file, or a sample in it, is damaged."""


def describe_exception(error: BaseException) -> str:
    """Return the type and the gist of `error` in one line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    gist = " ".join(lines[:2])[:300].rstrip(".")
    return f"{type(error).__name__}: {gist}" if gist else type(error).__name__
