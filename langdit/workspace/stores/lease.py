"""The lease that stands in for file locks on S3."""

import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import NamedTuple, Self

from langdit.errors import InputError, StoreError
from langdit.workspace.stores.documents import DamagedFileError, decode_json, encode_json
from langdit.workspace.stores.s3 import S3Store

LEASE_SECONDS = 60.0
_FILE = "lease.json"


class _Held(NamedTuple):
    tag: str | None = None
    owner: str | None = None
    seconds_left: float = 0


class Lease:
    """Lets one sweep at a time write to a workspace. It expires when its holder stops renewing it."""

    def __init__(self, store: S3Store, notify: Callable[[str], None] | None, seconds: float = LEASE_SECONDS) -> None:
        """Without `notify`, it does not wait for the lease of another holder to end."""
        self._store = store
        self._notify = notify
        self._seconds = seconds
        self._owner = uuid.uuid4().hex
        self._tag: str | None = None
        self._renewed = 0.0
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def is_lost(self) -> bool:
        """Whether the lease is gone or soon will be. It says so early, so that the runs stop before another's start."""
        return self._tag is None or time.time() - self._renewed > self._seconds / 2

    def _current(self) -> _Held:
        """Reads the stored lease. Its time left is by S3's clock alone."""
        try:
            content, reply = self._store.get_with_metadata(_FILE)
        except FileNotFoundError:
            return _Held()
        now = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"].split(" GMT")[0] + " GMT")
        try:
            lease = decode_json(content, self._store.url(_FILE))
        except DamagedFileError:
            lease = {"seconds": self._seconds}  # A live holder would have written it again in this time.
        left = lease["seconds"] and lease["seconds"] - (now - reply["LastModified"]).total_seconds()
        return _Held(reply["ETag"], lease.get("owner"), left)

    def _write(self, tag: str | None, seconds: float) -> None:
        started = time.time()
        content = encode_json({"seconds": seconds, "owner": self._owner, "nonce": uuid.uuid4().hex})
        if written := self._store.put_if(_FILE, content, tag):
            self._tag = written
            self._renewed = started
            return
        # A write of ours may have landed while its reply was lost.
        held = self._current()
        self._tag = held.tag if held.owner == self._owner else None

    def __enter__(self) -> Self:
        first = held = self._current()
        if held.seconds_left > 0 and self._notify:
            wait = f"If it is dead, its lease ends in {held.seconds_left:.0f} s."
            self._notify(f"Another sweep holds {self._store.root}. {wait}")
        while self._notify and held.seconds_left > 0 and held.tag == first.tag:
            time.sleep(min(1.0, held.seconds_left))
            held = self._current()
        if held.seconds_left <= 0:
            self._renewed = time.time()
            self._write(held.tag, self._seconds)
        if self._tag is None:
            raise InputError(f"another sweep is running on {self._store.root}, and S3 allows one at a time.")
        self._renewer.start()
        return self

    def _renew(self) -> None:
        while not self._released.wait(self._seconds / 20) and self._tag is not None:
            with suppress(StoreError):  # A short outage is ridden out.
                self._write(self._tag, self._seconds)

    def __exit__(self, *exception: object) -> None:
        self._released.set()
        self._renewer.join()
        if self._tag is not None:
            with suppress(StoreError):  # It expires by itself.
                self._write(self._tag, 0)
