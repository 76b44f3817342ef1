"""A store in an S3 bucket."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError
from s3fs import S3FileSystem

from langdit.errors import InputError, StoreError, first_line, is_disk_full
from langdit.workspace.stores.base import Store, commit_markers_first

_MISSING = ("NoSuchKey", "404")
_LOST_RACE = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")
_PATIENT = {"connect_timeout": 5, "read_timeout": 60, "retries": {"mode": "standard", "total_max_attempts": 10}}
_HASTY = Config(connect_timeout=5, read_timeout=5, retries={"mode": "standard", "total_max_attempts": 2})


def _code(error: BaseException | None) -> str:
    return str(error.response["Error"]["Code"]) if isinstance(error, ClientError) else ""


class S3Store(Store):
    """A store under a prefix of an S3 bucket."""

    def __init__(self, url: str) -> None:
        # Runs ride out an outage. Other nodes write too, so no listing may be remembered.
        files = S3FileSystem(config_kwargs=_PATIENT, use_listings_cache=False, skip_instance_cache=True)
        super().__init__(url.rstrip("/"), files, url.removeprefix("s3://"))
        self._bucket, _, prefix = self._base.partition("/")
        try:
            with self._at(""):
                # s3fs has no write on condition of an ETag, which the lease needs. It also needs a quick answer.
                self._hasty = boto3.session.Session().client("s3", config=_HASTY)
                self._hasty.list_objects_v2(Bucket=self._bucket, Prefix=prefix, MaxKeys=1)
        except StoreError as error:
            raise InputError(f"cannot open the workspace {error} Check the bucket and your AWS credentials.") from None

    @contextmanager
    def _at(self, path: str) -> Iterator[str]:
        """Turns the errors of boto and its HTTP clients, which are many, into those of any other store."""
        try:
            with super()._at(path) as full:
                yield full
        except Exception as error:
            is_missing = isinstance(error, FileNotFoundError) and _code(error.__cause__) != "NoSuchBucket"
            if is_missing or _code(error) in _MISSING:
                raise FileNotFoundError(self.url(path)) from None
            if is_disk_full(error):
                raise
            # Without its cause, whose traceback would show the endpoint's credentials.
            raise StoreError(f"{self.url(path)}: {first_line(error).rstrip('.')}.") from None

    def get_with_metadata(self, path: str) -> tuple[bytes, dict[str, Any]]:
        """A file's contents, and S3's whole reply with its ETag and times."""
        with self._at(path) as full:
            reply = self._hasty.get_object(Bucket=self._bucket, Key=full.partition("/")[2])
            return reply["Body"].read(), reply

    def put_if(self, path: str, data: bytes, tag: str | None) -> str | None:
        """Writes only if the file's ETag is `tag`, or it is absent for None. Gives the new ETag."""
        # HTTP wants an ETag in its quotes, and Ceph matches it only without them.
        conditions = [{"IfNoneMatch": "*"}] if tag is None else [{"IfMatch": tag}, {"IfMatch": tag.strip('"')}]
        with self._at(path) as full:
            key = full.partition("/")[2]
            for condition in conditions:
                try:
                    return str(self._hasty.put_object(Bucket=self._bucket, Key=key, Body=data, **condition)["ETag"])
                except ClientError as error:
                    if _code(error) not in _LOST_RACE:
                        raise
        return None

    def write(self, path: str, data: bytes) -> None:
        with self._at(path) as full:
            self._file_system.pipe_file(full, data)

    def create(self, path: str, data: bytes) -> None:
        self.put_if(path, data, None)

    def upload(self, path: str, source: Path) -> None:
        with self._at(path) as full:
            self._file_system.put_file(str(source), full)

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

    def delete(self, path: str) -> None:
        ordered = commit_markers_first(self.files(path))
        with self._at(path) as full:
            for file in [f"{full}/{name}" for name in ordered] or [full]:
                self._file_system.rm_file(file)

    def move(self, source: str, target: str) -> None:
        # Everything is copied before anything is deleted, so that a kill in between loses nothing.
        for suffix in [f"/{file}" for file in self.files(source)] or [""]:
            with self._at(source + suffix) as origin:
                self._file_system.cp_file(origin, f"{self._base}/{target}{suffix}")
        self.delete(source)
