"""The exceptions that a loader raises."""

import errno

_LIMIT_REMEDIES = {
    errno.EFBIG: "Raise the limit on file size (`ulimit -f`), which covers shared memory too.",
    errno.EMFILE: "Close some files, or raise the limit on open files (`ulimit -n`).",
    errno.ENOMEM: "Free some memory, or raise the limit on address space (`ulimit -v`).",
}


class PipelineError(ValueError):
    """A pipeline that cannot work. Raised before any batch is loaded."""


class MixedSizesError(PipelineError, TypeError):
    """A decoder for one size met images of several. FFCV raises a `TypeError` for that."""


class TransformError(RuntimeError):
    """A step failed while loading. If it raised an exception, that is the `__cause__`."""


class DataError(RuntimeError):
    """The dataset file, or a sample in it, is damaged."""


def describe_exception(error: BaseException) -> str:
    """Return the type and the gist of `error` in one line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    gist = " ".join(lines[:2])[:300].rstrip(".")
    return f"{type(error).__name__}: {gist}" if gist else type(error).__name__


def explain_os_error(error: OSError, action: str, other_remedy: str = "") -> OSError:
    """Return the same error, saying what was being done and which limit to raise."""
    remedy = _LIMIT_REMEDIES.get(error.errno or 0, "Check the limits of this system or container.")
    return OSError(
        error.errno, f"Cannot {action}: {error.strerror}. {remedy} {other_remedy}".strip()
    )
