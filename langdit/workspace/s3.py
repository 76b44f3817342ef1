"""A store in an S3 bucket."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from langdit.errors import InputError, StoreError, first_line
from langdit.workspace.store import VOUCHERS, Store

_MISSING = ("NoSuchKey", "404")
_LOST_RACE = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")
_PATIENT = Config(connect_timeout=5, retries={"mode": "standard", "total_max_attempts": 10})
_HASTY = Config(connect_timeout=5, read_timeout=5, retries={"mode": "standard", "total_max_attempts": 2})


def _code(error: Exception) -> str:
    return str(error.response["Error"]["Code"]) if isinstance(error, ClientError) else ""


class S3Store(Store):
    def __init__(self, url: str) -> None:
        self.root = url.rstrip("/")
        self._bucket, _, self._prefix = self.root.removeprefix("s3://").partition("/")
        try:
            with self._request(""):
                # Runs ride out an outage. Opening the workspace and holding its lease need a quick answer.
                session = boto3.session.Session()
                self._client, self._hasty = (session.client("s3", config=config) for config in (_PATIENT, _HASTY))
                self._hasty.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)
        except StoreError as error:
            raise InputError(f"cannot open the workspace {error} Check the bucket and your AWS credentials.") from None

    def _key(self, path: str) -> str:
        return f"{self._prefix}/{path}".strip("/")

    @contextmanager
    def _request(self, path: str) -> Iterator[dict[str, str]]:
        """Gives the arguments that name a file, and turns boto's errors into those of any other store."""
        try:
            yield {"Bucket": self._bucket, "Key": self._key(path)}
        except (Boto3Error, BotoCoreError, ClientError) as error:
            if _code(error) in _MISSING:
                raise FileNotFoundError(self.url(path)) from None
            raise StoreError(f"{self.url(path)}: {first_line(error).rstrip('.')}.") from error

    def get_with_metadata(self, path: str) -> tuple[bytes, dict[str, Any]]:
        with self._request(path) as named:
            reply = self._hasty.get_object(**named)
            return reply["Body"].read(), reply

    def put_if(self, path: str, data: bytes, tag: str | None) -> str | None:
        """Writes only if the file's ETag is `tag`, or it is absent for None. Gives the new ETag."""
        condition = {"IfNoneMatch": "*"} if tag is None else {"IfMatch": tag}
        with self._request(path) as named:
            try:
                return str(self._hasty.put_object(**named, Body=data, **condition)["ETag"])
            except ClientError as error:
                if _code(error) in _LOST_RACE:
                    return None
                raise

    def read(self, path: str) -> bytes:
        with self._request(path) as named:
            return bytes(self._client.get_object(**named)["Body"].read())

    def write(self, path: str, data: bytes) -> None:
        with self._request(path) as named:
            self._client.put_object(**named, Body=data)

    def create(self, path: str, data: bytes) -> None:
        self.put_if(path, data, None)

    def upload(self, path: str, source: Path) -> None:
        with self._request(path) as named:
            self._client.upload_file(Filename=str(source), **named)

    def download(self, path: str, target: Path) -> None:
        with self._request(path) as named:
            self._client.download_file(Filename=str(target), **named)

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

    def _list(self, path: str, **options: str) -> dict[str, int]:
        prefix, sizes = f"{self._key(path)}/".lstrip("/"), dict[str, int]()
        with self._request(path):
            paginator = self._client.get_paginator("list_objects_v2")
            for page in paginator.paginate(Bucket=self._bucket, Prefix=prefix, **options):
                sizes |= {entry["Key"]: entry["Size"] for entry in page.get("Contents", [])}
                sizes |= {entry["Prefix"].rstrip("/"): 0 for entry in page.get("CommonPrefixes", [])}
        return {name.removeprefix(prefix): sizes[name] for name in sorted(sizes) if name != prefix}

    def children(self, path: str) -> list[str]:
        return list(self._list(path, Delimiter="/"))

    def files(self, path: str) -> list[str]:
        return list(self._list(path))

    def sizes(self, path: str) -> dict[str, int]:
        return self._list(path)

    def delete(self, path: str) -> None:
        inside = sorted(self.files(path), key=lambda file: file not in VOUCHERS)
        for name in [path, *(f"{path}/{file}" for file in inside)]:
            with self._request(name) as named:
                self._client.delete_object(**named)

    def move(self, source: str, target: str) -> None:
        # Everything is copied before anything is deleted, so that a kill in between loses nothing.
        for suffix in [f"/{file}" for file in self.files(source)] or [""]:
            with self._request(source + suffix) as origin:
                self._client.copy(origin, self._bucket, self._key(target + suffix))
        self.delete(source)
