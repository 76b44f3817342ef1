"""Where files are on this machine, and their checksums."""

import hashlib
import os
import platform
from contextlib import suppress
from pathlib import Path

PACKAGE = Path(__file__).parent
"""The folder of the langdit package."""


def user_path(written: str | Path, base: Path = Path()) -> Path:
    """Makes a path that the user wrote absolute. Links are kept, since a link's name says its file's format."""
    return Path(os.path.abspath(base / os.path.expanduser(written)))  # noqa: PTH100, PTH111


def file_digest(path: Path) -> str:
    """The SHA-256 of a file, read afresh each time so that it can detect damage."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    """The folder of this machine's caches. It can be deleted at any time between sweeps."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "langdit"
    return Path(os.environ.get("LANGDIT_CACHE") or default)


def cache_compiled_code() -> None:
    """Points torch at the cache for compiled code. It makes that folder even if it compiles nothing."""
    with suppress(OSError):  # With a read-only home, torch keeps to the temporary folder.
        folder = cache_folder().absolute() / "compiled" / platform.node()  # Machines may share a home.
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder))


def shipped(name: str) -> Path:
    """The path of a shipped file or folder: inside the package when installed, beside it in a checkout."""
    return PACKAGE / "shipped" / name if (PACKAGE / "shipped").is_dir() else PACKAGE.parent / name
