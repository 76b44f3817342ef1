"""A store in an S3 bucket, and the lease that stands in for file locks there."""

import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from langdit.errors import InputError, first_line
from langdit.workspace.store import Store, decode_json, encode_json

LEASE_SECONDS = 60.0
_LEASE = "lease.json"
_MISSING = ("NoSuchKey", "404")
_LOST_RACE = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


def _code(error: ClientError) -> str:
    return str(error.response["Error"]["Code"])


class S3Store(Store):
    def __init__(self, url: str) -> None:
        self.root = url.rstrip("/")
        self._bucket, _, self._prefix = self.root.removeprefix("s3://").partition("/")
        try:
            self._client = boto3.session.Session().client(
                "s3", config=Config(connect_timeout=5, retries={"mode": "standard"})
            )
            self._client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)
        except (BotoCoreError, ClientError) as error:
            raise InputError(
                f"cannot open the workspace {url}: {first_line(error)}. Check the bucket and your AWS credentials."
            ) from None

    def _key(self, path: str) -> str:
        return f"{self._prefix}/{path}".strip("/")

    @contextmanager
    def _missing_as_error(self, path: str) -> Iterator[None]:
        try:
            yield
        except ClientError as error:
            if _code(error) in _MISSING:
                raise FileNotFoundError(self.url(path)) from None
            raise

    def get(self, path: str) -> Any:
        with self._missing_as_error(path):
            return self._client.get_object(Bucket=self._bucket, Key=self._key(path))

    def put_if(self, path: str, data: bytes, tag: str | None) -> str | None:
        """Writes only if the file's ETag is `tag`, or it is absent for None. Gives the new ETag."""
        condition = {"IfNoneMatch": "*"} if tag is None else {"IfMatch": tag}
        try:
            return str(
                self._client.put_object(Bucket=self._bucket, Key=self._key(path), Body=data, **condition)["ETag"]
            )
        except ClientError as error:
            if _code(error) in _LOST_RACE:
                return None
            raise

    def read(self, path: str) -> bytes:
        return bytes(self.get(path)["Body"].read())

    def write(self, path: str, data: bytes) -> None:
        self._client.put_object(Bucket=self._bucket, Key=self._key(path), Body=data)

    def create(self, path: str, data: bytes) -> None:
        self.put_if(path, data, None)

    def upload(self, path: str, source: Path) -> None:
        self._client.upload_file(str(source), self._bucket, self._key(path))

    def download(self, path: str, target: Path) -> None:
        with self._missing_as_error(path):
            self._client.download_file(self._bucket, self._key(path), str(target))

    @contextmanager
    def writing(self, path: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="langdit-") as folder:
            yield Path(folder, "file")
            self.upload(path, Path(folder, "file"))

    @contextmanager
    def reading(self, path: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="langdit-") as folder:
            self.download(path, Path(folder, "file"))
            yield Path(folder, "file")

    def _list(self, path: str, **options: str) -> list[str]:
        prefix = f"{self._key(path)}/".lstrip("/")
        names = []
        for page in self._client.get_paginator("list_objects_v2").paginate(
            Bucket=self._bucket, Prefix=prefix, **options
        ):
            names += [entry["Key"] for entry in page.get("Contents", [])]
            names += [entry["Prefix"].rstrip("/") for entry in page.get("CommonPrefixes", [])]
        return sorted(name.removeprefix(prefix) for name in names if name != prefix)

    def children(self, path: str) -> list[str]:
        return self._list(path, Delimiter="/")

    def files(self, path: str) -> list[str]:
        return self._list(path)

    def delete(self, path: str) -> None:
        for name in [path, *(f"{path}/{file}" for file in self.files(path))]:
            self._client.delete_object(Bucket=self._bucket, Key=self._key(name))

    def move(self, source: str, target: str) -> None:
        # Everything is copied before anything is deleted, so that a kill in between loses nothing.
        for suffix in [f"/{file}" for file in self.files(source)] or [""]:
            origin = {"Bucket": self._bucket, "Key": self._key(source + suffix)}
            self._client.copy(origin, self._bucket, self._key(target + suffix))
        self.delete(source)


class Lease:
    """Lets one sweep at a time write to an S3 workspace. It expires when its holder stops renewing it."""

    def __init__(self, store: S3Store, notify: Callable[[str], None], seconds: float = LEASE_SECONDS) -> None:
        self._store, self._notify, self._seconds = store, notify, seconds
        self._tag: str | None = None
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self.lost = threading.Event()

    def _write(self, tag: str | None, seconds: float) -> str | None:
        return self._store.put_if(_LEASE, encode_json({"seconds": seconds, "nonce": uuid.uuid4().hex}), tag)

    def _current(self) -> tuple[str | None, float]:
        """The lease's ETag and the seconds that it has left, by S3's clock alone."""
        try:
            reply = self._store.get(_LEASE)
        except FileNotFoundError:
            return None, 0
        now = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"].split(" GMT")[0] + " GMT")
        seconds = decode_json(reply["Body"].read(), self._store.url(_LEASE))["seconds"]
        return reply["ETag"], seconds and seconds - (now - reply["LastModified"]).total_seconds()

    def __enter__(self) -> "Lease":
        first, left = self._current()
        if left > 0:
            self._notify(f"Another sweep holds {self._store.root}. If it is dead, its lease ends in {left:.0f} s.")
        tag = first
        while left > 0 and tag == first:
            time.sleep(min(1.0, left))
            tag, left = self._current()
        self._tag = None if left > 0 else self._write(tag, self._seconds)
        if self._tag is None:
            raise InputError(
                f"another sweep is running on {self._store.root}, and S3 allows one at a time. Wait for it."
            )
        self._renewer.start()
        return self

    def _renew(self) -> None:
        renewed = time.monotonic()
        while not self._released.wait(self._seconds / 20):
            with suppress(BotoCoreError, ClientError):  # A short outage is ridden out.
                self._tag = self._write(self._tag, self._seconds)
                renewed = time.monotonic()
            # Given up with time to spare, so that the runs have stopped before another sweep can start.
            if self._tag is None or time.monotonic() - renewed > self._seconds / 2:
                self.lost.set()
                return

    def __exit__(self, *exception: object) -> None:
        self._released.set()
        self._renewer.join()
        if self._tag is not None:
            with suppress(BotoCoreError, ClientError):  # It expires by itself.
                self._write(self._tag, 0)
