"""Files that appear whole or not at all."""

import contextlib
import os
import secrets
from pathlib import Path
from typing import Self


class Staged:
    """A file that takes the place of `path` on `publish`, and otherwise leaves nothing behind.

    Where the file system allows, it has no name until then, so not even SIGKILL leaves it.
    """

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        self._draft = self._path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")
        try:
            descriptor = os.open(self._path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
        except OSError:
            descriptor = os.open(self._draft, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666)
        self.file = os.fdopen(descriptor, "wb")

    def secure(self) -> None:
        """Do all that a full disk can make fail."""
        self.file.flush()
        os.fsync(descriptor := self.file.fileno())
        if not self._draft.exists():  # With a descriptor, `link` follows the link in /proc.
            os.link(f"/proc/self/fd/{descriptor}", self._draft, src_dir_fd=descriptor)

    def publish(self) -> None:
        self._draft.replace(self._path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._draft.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # What it could not write is of no use any more.
            self.file.close()
