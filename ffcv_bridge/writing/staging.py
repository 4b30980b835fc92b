"""Writes files atomically: each appears complete or not at all."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path
from typing import IO, Self


def open_spool(path: Path) -> IO[bytes]:
    """Return an unnamed file beside `path`, as the system's temporary folder may be in memory."""
    return tempfile.TemporaryFile(dir=path.parent)


class Staged:
    """A temporary file that replaces `path` on `publish`, and is otherwise deleted.

    Where the file system allows, it is unnamed while written, so even SIGKILL leaves nothing.
    """

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        self._temporary = self._path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")
        try:
            descriptor = os.open(self._path.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
        except OSError:
            descriptor = os.open(self._temporary, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666)
        self.file = os.fdopen(descriptor, "wb")

    def sync(self) -> None:
        """Flush and name the file. After this, a full disk cannot make `publish` fail."""
        self.file.flush()
        os.fsync(descriptor := self.file.fileno())
        if not self._temporary.exists():  # With a descriptor, `link` follows the link in /proc.
            os.link(f"/proc/self/fd/{descriptor}", self._temporary, src_dir_fd=descriptor)

    def publish(self) -> None:
        self._temporary.replace(self._path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._temporary.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # Any unflushed data is no longer needed.
            self.file.close()
