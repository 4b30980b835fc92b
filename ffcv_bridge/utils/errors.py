"""The library's exceptions, which carry a problem and its remedy as separate attributes."""

import errno

_LIMIT_REMEDIES = {
    errno.EFBIG: "Raise the limit on file size (`ulimit -f`), which covers shared memory too.",
    errno.EMFILE: "Close some files, or raise the limit on open files (`ulimit -n`).",
    errno.ENOMEM: "Free some memory, or raise the limit on address space (`ulimit -v`).",
}
# Ends every remedy that advises a mode for `Decode`, which converts palette indices to colours.
KEEPING_CLASS_IDS = (
    "A mode can change a mask's class ids, so for masks follow Decode() with "
    "`lambda mask: np.array(mask, np.int32)`."
)


class Error(Exception):
    """Base class of our errors. The message is the problem, followed by the remedy.

    Attributes:
        problem: What went wrong, in whole sentences.
        remedy: What a programmer can do about it.
        cli_remedy: What a user of the `ffcv-bridge` command can do. By default, `remedy`.
    """

    def __init__(self, *args: object, remedy: str = "", cli_remedy: str | None = None) -> None:
        self.problem = str(args[0]) if args else ""
        self.remedy = remedy
        self.cli_remedy = remedy if cli_remedy is None else cli_remedy
        super().__init__(*((self._add_remedy(remedy),) if remedy else args))

    @property
    def cli_message(self) -> str:
        """The message for a user of the `ffcv-bridge` command."""
        return self._add_remedy(self.cli_remedy) if self.cli_remedy else self.problem

    def _add_remedy(self, remedy: str) -> str:
        return self.problem + ("\n" if "\n" in self.problem else " ") + remedy


class PipelineError(Error, ValueError):
    """A pipeline that cannot work. Raised before any batch is loaded."""


class MixedSizesError(PipelineError, TypeError):
    """A fixed-size decoder was given images of varying sizes. FFCV raises `TypeError` for that."""


class TransformError(Error, RuntimeError):
    """A step failed while loading. If it raised an exception, that is the `__cause__`."""


class DataError(Error, RuntimeError):
    """The dataset file, or a sample in it, is damaged."""


class SampleError(Exception):
    """An internal error, raised by code that does not know which sample it is working on.

    Its arguments are the text before the sample's name, the text after it, and the remedy.
    """

    def __str__(self) -> str:
        return str(self.name_sample("the image"))

    def name_sample(self, sample: str) -> TransformError:
        before, after, remedy = self.args
        return TransformError(f"{before}{sample}{after}", remedy=remedy)


class Damaged(OSError):
    """An internal error: a stored JPEG cannot be decoded. The loader makes a `DataError` of it."""


def describe_exception(error: BaseException) -> str:
    """Return the type of `error` and the start of its message, in one line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    gist = " ".join(lines[:2])[:300].rstrip(".")
    return f"{type(error).__name__}: {gist}" if gist else type(error).__name__


def explain_os_error(error: OSError, action: str, other_remedy: str = "") -> OSError:
    """Return a copy of `error` whose message names the failed action and the limit to raise."""
    remedy = _LIMIT_REMEDIES.get(error.errno or 0, "Check the limits of this system or container.")
    return OSError(
        error.errno, f"Cannot {action}: {error.strerror}. {remedy} {other_remedy}".strip()
    )
