"""The store that a folder or an address names."""

from pathlib import Path

from langdit.errors import InputError
from langdit.files import user_path
from langdit.workspace.stores.base import LocalStore, Store

DEFAULT_WORKSPACE, WORKSPACE_VARIABLE = "runs", "LANGDIT_WORKSPACE"


def open_store(location: str | Path) -> Store:
    text = str(location)
    if text.startswith("s3://"):
        from langdit.workspace.stores.s3 import S3Store

        return S3Store(text)
    if "://" in text:
        raise InputError(f"the workspace '{text}' is neither a folder nor an s3:// address.")
    return LocalStore(user_path(text).resolve())
