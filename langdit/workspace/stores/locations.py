"""Opening the store that a folder or an address names. S3's libraries are imported only for an address."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from langdit.credentials import has_credentials
from langdit.errors import InputError
from langdit.files import user_path
from langdit.workspace.stores.base import LocalStore, Store

DEFAULT_WORKSPACE = "runs"
WORKSPACE_VARIABLE = "LANGDIT_WORKSPACE"


def open_store(location: str | Path) -> Store:
    """The store of a folder or an s3:// address."""
    text = str(location)
    if text.startswith("s3://"):
        if has_credentials(text):
            raise InputError(
                f"the address of the workspace {text} holds credentials, and it is stored and shown. "
                "Give them as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or in an AWS profile."
            )
        from langdit.workspace.stores.s3 import S3Store

        return S3Store(text)
    if "://" in text:
        raise InputError(f"the workspace '{text}' is neither a folder nor an s3:// address.")
    return LocalStore(user_path(text).resolve())


@contextmanager
def sole_writer(store: Store, notify: Callable[[str], None] | None) -> Iterator[Callable[[], bool]]:
    """On S3, holds the lease and gives a check for whether it was lost. A folder has its locks instead.

    With `notify`, it says that another command holds the lease, and waits to see if that is dead. Without, it refuses.
    """
    if isinstance(store, LocalStore):
        yield lambda: False
        return
    from langdit.workspace.stores.lease import Lease
    from langdit.workspace.stores.s3 import S3Store

    assert isinstance(store, S3Store)
    with Lease(store, notify) as lease:
        yield lease.is_lost
