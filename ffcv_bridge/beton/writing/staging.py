"""Writes files atomically: each appears complete or not at all."""

import contextlib
import os
import secrets
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Self

_SYNC_BYTES = 1 << 23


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
        self._syncer = ThreadPoolExecutor(1)
        self._synced = 0
        self._syncing: Future[None] | None = None

    def sync_ahead(self) -> None:
        """Have the disk catch up in the background, so that `sync` has little left to wait for."""
        is_idle = not self._syncing or self._syncing.done()
        if is_idle and self.file.tell() - self._synced >= _SYNC_BYTES:
            self._finish_syncing()
            self._synced = self.file.tell()
            self._syncing = self._syncer.submit(os.fdatasync, self.file.fileno())

    def _finish_syncing(self) -> None:
        if self._syncing:
            self._syncing.result()  # Linux reports a failed write only once.

    def sync(self) -> None:
        """Flush and name the file. After this, a full disk cannot make `publish` fail."""
        self._finish_syncing()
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
        self._syncer.shutdown()
        with contextlib.suppress(OSError):  # Any unflushed data is no longer needed.
            self.file.close()
