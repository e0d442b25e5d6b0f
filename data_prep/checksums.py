"""Digests that name content, and checksums that notice damage."""

import hashlib
import json
import stat
from pathlib import Path

from data_prep.errors import UserError
from data_prep.files import exists
from data_prep.retries import retried


def damaged(path: Path) -> UserError:
    return UserError(f"{path} is missing or damaged: run the same `vmmoe prepare` command again to repair it")


def digest(value: object) -> str:
    """128 bits of the SHA-256 of a JSON value, in hexadecimal."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def hash64(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


@retried
def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_intact(path: Path, expected: str) -> bool:
    return exists(path, stat.S_ISREG) and checksum(path) == expected


def require_intact(path: Path, expected: str) -> Path:
    if not is_intact(path, expected):
        raise damaged(path)
    return path
