"""A hash that is the same in every process, for salts and keys."""

import hashlib


def hash_name(*parts: object) -> int:
    """Return 64 bits that depend only on `parts`, in any process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")
