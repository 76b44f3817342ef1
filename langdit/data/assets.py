"""Folders that every worker needs, such as token files: stored once in the workspace, and cached on each node."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from langdit.config.content_hashes import is_local, model_files
from langdit.config.corpus.files import skipped_files
from langdit.config.settings import DataSettings, RunSpec
from langdit.data.prepare import OnProgress, prepare_tokens, surveyed
from langdit.data.revisions import commit_to_read, warn_if_moved
from langdit.data.sources import check_source
from langdit.data.tokenizer import fetch_tokenizer
from langdit.data.tokens import row_count, stored_tokenizer
from langdit.errors import InputError
from langdit.files import cache_folder, file_digest
from langdit.registry.metrics import Metric, lack_for_distance
from langdit.sweep.run import Run
from langdit.values import fingerprint
from langdit.workspace.runs.folder import MANIFEST
from langdit.workspace.stores.base import LocalStore, Store
from langdit.workspace.stores.documents import DamagedFileError
from langdit.workspace.workspace import Workspace

_MANY_EPOCHS = 4


def data_path(data_key: str) -> str:
    return f"data/{data_key}"


def _is_sound(folder: Path, manifest: Mapping[str, Any]) -> bool:
    files = manifest["files"].items()
    return all((folder / name).is_file() and file_digest(folder / name) == digest for name, digest in files)


def _publish(store: Store, path: str, folder: Path, manifest: Mapping[str, Any]) -> None:
    for name in manifest["files"]:
        store.upload(f"{path}/{name}", folder / name)
    store.write_json(f"{path}/{MANIFEST}", manifest, indent=1)


def check_preparable(workspace: Workspace, data_key: str, data: DataSettings) -> None:
    """What can be found wrong with a corpus and its tokenizer in seconds."""
    if not workspace.store.files(data_path(data_key)):
        check_source(data, fetch_tokenizer(data.tokenizer))


def _brought_up_to_date(folder: Path, manifest: dict[str, Any], data: DataSettings) -> dict[str, Any] | None:
    """An earlier version's manifest, with what was read. None if it took a tokenizer with gaps to be smaller."""
    tokenizer = stored_tokenizer(folder, manifest)
    if tokenizer.size != manifest["tokenizer_size"]:
        return None
    manifest = manifest | {"read": surveyed(folder, manifest["dtype"], data, tokenizer)}
    LocalStore(folder).write_json(MANIFEST, manifest, indent=1)
    return manifest


def _usable_manifest(
    workspace: Workspace, path: str, data: DataSettings, warn: Callable[[str], None]
) -> dict[str, Any] | None:
    """Token files that cannot be used are deleted."""
    store, folder = workspace.store, workspace.local_folder / path
    is_here = isinstance(store, LocalStore)
    try:
        manifest = store.find_json(f"{path}/{MANIFEST}")
        if manifest is None:
            return None
        if is_here and not _is_sound(folder, manifest):
            raise DamagedFileError
    except DamagedFileError:
        warn(f"The token files in {store.url(path)} fail their checksum, so they are prepared again.")
        manifest = None
    if manifest and "read" not in manifest:
        if manifest["documents"] == 1:  # No run could use it. Today such a corpus is cut into pieces.
            manifest = None
        elif is_here:
            manifest = _brought_up_to_date(folder, manifest, data)
    if manifest is None:
        store.delete(path)
    return manifest


def ensure_tokens(
    workspace: Workspace, data_key: str, data: DataSettings, on_progress: OnProgress, warn: Callable[[str], None]
) -> dict[str, Any]:
    """The manifest of the token files, which are made now unless they exist and are sound."""
    path, store = data_path(data_key), workspace.store
    folder = workspace.local_folder / path
    with workspace.lock(f"data-{data_key}"):
        manifest = _usable_manifest(workspace, path, data, warn)
        if manifest is None:
            if is_local(data.source) and (skipped := skipped_files(data.source)):
                warn(
                    f"{len(skipped)} file(s) in {data.source} are not read as corpus, such as {skipped[0].name}. "
                    "A glob as data.source reads just what it matches."
                )
            tokenizer = fetch_tokenizer(data.tokenizer)
            check_source(data, tokenizer)
            prepare_tokens(folder, data, tokenizer, on_progress, commit_to_read(workspace, data, warn))
            manifest = LocalStore(folder).read_json(MANIFEST)
            if not isinstance(store, LocalStore):
                _publish(store, path, folder, manifest)
                LocalStore(workspace.local_folder).delete(path)
    warn_if_moved(data, manifest.get("commit"), warn)
    return manifest


def check_corpus(manifest: Mapping[str, Any], run: Run) -> list[str]:
    """Refuses a corpus that cannot serve the run, and gives warnings about one that barely can."""
    spec = run.spec()
    data, documents = spec.data, manifest["documents"]
    training, held_out = row_count(manifest, "train", data), row_count(manifest, "held_out", data)
    if documents == 0:
        raise InputError(f"data.source: the corpus '{data.source}' is empty: it holds no text.")
    if training < spec.train.batch or held_out < 2:
        rule = "data.held_out_every" if data.held_out_last is None else "data.held_out_last"
        raise InputError(
            f"data.source: the corpus '{data.source}' is too small. Its {documents:,} document(s) give {training:,} "
            f"training and {held_out:,} held-out rows of {data.length} tokens, where {spec.train.batch} (train.batch) "
            f"and 2 are needed. Add text, or lower data.length or {rule}."
        )
    if manifest["tokenizer_size"] > spec.model.vocab_rows:
        raise InputError(
            f"model.vocab_rows is {spec.model.vocab_rows:,}, but the tokenizer '{data.tokenizer}' has "
            f"{manifest['tokenizer_size']:,} ids. Raise it, or set it to null."
        )
    warnings = []
    epochs = spec.train.last_step * spec.train.batch / training
    if epochs > _MANY_EPOCHS:
        warnings.append(f"This budget repeats the corpus {epochs:,.0f} times, so models may memorise it.")
    return warnings + _too_few_to_evaluate(held_out, spec, run.metrics)


def _too_few_to_evaluate(held_out: int, spec: RunSpec, metrics: Sequence[Metric]) -> list[str]:
    samples, warnings = spec.eval.samples, []
    if held_out < max(spec.eval.nelbo_rows, samples):
        warnings.append(f"Only {held_out:,} rows are held out, so the NELBO and the reference rows rest on those.")
    if spec.eval.prompt_tokens and held_out < samples:
        warnings.append(f"Only {held_out:,} rows are held out, so some of the {samples:,} samples share a prompt.")
    for metric in metrics:
        if metric.stage == "features" and (lack := lack_for_distance(metric, samples, held_out)):
            warnings.append(lack)
    return warnings


def publish_model(workspace: Workspace, location: str) -> str:
    """Puts a scorer's files in the workspace, so that workers on other nodes need no hub."""
    folder = Path(location)
    manifest = {"files": {file.name: file_digest(file) for file in model_files(folder)}}
    path = f"scorers/{fingerprint(manifest)}"
    if workspace.store.read_json_if_valid(f"{path}/{MANIFEST}") is None:
        _publish(workspace.store, path, folder, manifest)
    return path


def cached_on_node(store: Store, path: str) -> Path:
    """A verified copy on this machine's disk, named by its contents and made by the first worker that asks."""
    manifest = store.read_json(f"{path}/{MANIFEST}")
    copy = LocalStore(cache_folder() / "assets" / fingerprint(manifest["files"]))
    copy.folder.mkdir(parents=True, exist_ok=True)
    with FileLock(copy.folder.with_suffix(".lock")):
        if copy.read_json_if_valid(MANIFEST) is None:
            for name, digest in manifest["files"].items():
                with copy.writing(name) as target:
                    store.download(f"{path}/{name}", target)
                    if file_digest(target) != digest:
                        raise DamagedFileError(f"{store.url(path)}/{name} fails its checksum. Delete that folder.")
            copy.write_json(MANIFEST, manifest)
    return copy.folder
