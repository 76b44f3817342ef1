"""Folders that every worker needs, such as token files: prepared and checked once, in the workspace."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from langdit.config.content_hashes import model_files
from langdit.config.settings import DataSettings, RunSpec
from langdit.config.sources import Source, all_sources, held_out_sources, training_sources
from langdit.data.checks import check_summary, check_tokenizer
from langdit.data.markov import prepare_draws
from langdit.data.node_copies import readable
from langdit.data.overview import stored_documents, summarise
from langdit.data.prepare import OnProgress, prepare_tokens
from langdit.data.revisions import commit_to_read, warn_if_moved
from langdit.data.sources import check_source
from langdit.data.tokenizer import fetch_tokenizer
from langdit.data.tokens import Corpus, held_out_quotas, row_count, stored_tokenizer
from langdit.errors import InputError
from langdit.files import file_digest
from langdit.registry.metrics import Metric, why_no_distance
from langdit.sweep.run import Run
from langdit.values import fingerprint
from langdit.workspace.run_folders.folder import MANIFEST
from langdit.workspace.stores.base import LocalStore, Store
from langdit.workspace.stores.documents import DamagedFileError
from langdit.workspace.workspace import Workspace

Manifests = Mapping[str, Mapping[str, Any]]
"""The manifests of token files, by their key."""
_MANY_EPOCHS = 4


def data_path(data_key: str) -> str:
    """Where in a workspace the token files with this key are."""
    return f"data/{data_key}"


def readable_folder(workspace: Workspace, data_key: str) -> Path:
    """The folder on this machine that holds the token files with this key."""
    return readable(workspace.store, data_path(data_key))


def open_corpus(workspace: Workspace, run: Run, locate: Callable[[Store, str], Path] = readable) -> Corpus:
    """The rows that a run trains and is evaluated on. Its token files must be prepared."""
    folders = {key: locate(workspace.store, data_path(key)) for key in sorted(run.data_keys)}
    sources = [(folders[key], share) for key, share in run.data_shares.items()]
    return Corpus(sources, run.data, {key: folders[key] for key in run.held_out_keys})


def _publish(store: Store, path: str, folder: Path, manifest: Mapping[str, Any]) -> None:
    for name in manifest["files"]:
        store.upload(f"{path}/{name}", folder / name)
    store.write_json(f"{path}/{MANIFEST}", manifest, indent=1)


def has_tokens(workspace: Workspace, data_key: str) -> bool:
    """Whether the workspace has whole token files with this key."""
    return MANIFEST in workspace.store.children(data_path(data_key))


def check_preparable(workspace: Workspace, data_key: str, data: DataSettings) -> None:
    """Raises InputError for what can be found wrong with a corpus and its tokenizer in seconds."""
    if workspace.store.files(data_path(data_key)):
        return
    check_source(data, fetch_tokenizer(data.tokenizer))


def _match_their_checksums(folder: Path, manifest: Mapping[str, Any]) -> bool:
    files = manifest["files"].items()
    return all((folder / name).is_file() and file_digest(folder / name) == digest for name, digest in files)


def _valid_manifest(
    workspace: Workspace, path: str, data: DataSettings, warn: Callable[[str], None]
) -> dict[str, Any] | None:
    """The manifest of stored token files, or None if there are none. Files that are not valid are deleted."""
    store = workspace.store
    try:
        manifest = store.find_json(f"{path}/{MANIFEST}")
        if manifest is None:
            return None
        is_valid = manifest["documents"] != 1 or data.max_documents == 1  # A lone document is to be cut into pieces.
        if isinstance(store, LocalStore):  # Remote files are checked when a node copies them.
            folder = workspace.local_folder / path
            if not _match_their_checksums(folder, manifest):
                raise DamagedFileError
            is_valid = is_valid and stored_tokenizer(folder, manifest).size == manifest["tokenizer_size"]
        if is_valid:
            return manifest
    except DamagedFileError:
        warn(f"The token files in {store.url(path)} fail their checksum, so they are prepared again.")
    store.delete(path)
    return None


def _prepare(
    workspace: Workspace, path: str, data: DataSettings, on_progress: OnProgress, warn: Callable[[str], None]
) -> dict[str, Any]:
    folder = workspace.local_folder / path
    if data.is_markov:
        manifest = prepare_draws(folder, data)
    else:
        tokenizer = fetch_tokenizer(data.tokenizer)
        check_source(data, tokenizer)
        manifest = prepare_tokens(folder, data, tokenizer, on_progress, commit_to_read(workspace, data, warn))
    if not isinstance(workspace.store, LocalStore):
        _publish(workspace.store, path, folder, manifest)
        LocalStore(workspace.local_folder).delete(path)
    return manifest


def _checked(workspace: Workspace, path: str, manifest: dict[str, Any], data: DataSettings) -> dict[str, Any]:
    """Refuses stored token files that were misread. A summary that the checks find lacking is made and stored."""
    if data.is_markov:
        return manifest
    store = workspace.store
    if "commonest_token" not in manifest.get("read", {}):
        folder = readable(store, path)
        tokenizer = stored_tokenizer(folder, manifest)
        dtype = manifest["dtype"]
        check_tokenizer(tokenizer, stored_documents(folder / "train.bin", dtype, tokenizer.eos), data.tokenizer)
        manifest = manifest | {"read": manifest.get("read", {}) | summarise(folder, dtype, tokenizer)}
        store.write_json(f"{path}/{MANIFEST}", manifest, indent=1)
    check_summary(manifest["read"], data)
    return manifest


def check_stored_tokens(workspace: Workspace, data_key: str, data: DataSettings) -> None:
    """Refuses a corpus whose stored token files were misread, so that its finished runs are not shown as results."""
    path = data_path(data_key)
    manifest = workspace.store.read_json_if_valid(f"{path}/{MANIFEST}")
    if manifest is not None:
        with workspace.lock(f"data-{data_key}"), suppress(OSError, DamagedFileError):  # Finished runs need no tokens.
            _checked(workspace, path, manifest, data)


def ensure_tokens(
    workspace: Workspace, data_key: str, data: DataSettings, on_progress: OnProgress, warn: Callable[[str], None]
) -> dict[str, Any]:
    """Gives the manifest of a corpus's token files, and first prepares them unless they exist and are valid."""
    path = data_path(data_key)
    with workspace.lock(f"data-{data_key}"):
        manifest = _valid_manifest(workspace, path, data, warn) or _prepare(workspace, path, data, on_progress, warn)
        manifest = _checked(workspace, path, manifest, data)
    warn_if_moved(data, manifest.get("commit"), warn)
    return manifest


def epochs_of(source: Source, manifests: Manifests, run: Run) -> float:
    """How often a run goes through one of its sources by its last step, together with the runs that it continues."""
    key = source.key(run.content_hashes)
    rows = sum(reading.shares.get(key, 0) * (reading.stop - reading.start) for reading in run.readings)
    return rows / row_count(manifests[key], "train", source.data)


def _check_size(manifest: Mapping[str, Any], data: DataSettings, training: int, held_out: int) -> None:
    """Refuses a corpus with fewer than so many training and held-out rows."""
    documents = manifest["documents"]
    found = {split: row_count(manifest, split, data) for split in ("train", "held_out")}
    if documents == 0:
        raise InputError(f"data.source: the corpus '{data.source}' is empty: it holds no text.")
    if found["train"] < training or found["held_out"] < held_out:
        rule = "data.held_out_every" if data.held_out_last is None else "data.held_out_last"
        raise InputError(
            f"data.source: the corpus '{data.source}' is too small. Its {documents:,} document(s) give "
            f"{found['train']:,} training and {found['held_out']:,} held-out rows of {data.length} tokens, where "
            f"{training}{' (train.batch)' if training else ''} and {held_out} are needed. Add text, or lower "
            f"data.length{f' or {rule}' if training else ''}."
        )


def _vocabulary(workspace: Workspace, data_key: str, manifest: Mapping[str, Any]) -> list[Any]:
    tokenizer = stored_tokenizer(readable_folder(workspace, data_key), manifest)
    return [tokenizer.bos, tokenizer.eos, *(tokenizer.decode([each], True) for each in range(tokenizer.size))]


def _check_one_tokenizer(workspace: Workspace, manifests: Manifests, name: str) -> None:
    """A tokenizer on the hub is known by its name, and may have changed between the preparation of two corpora."""
    by_files = {
        fingerprint({file: digest for file, digest in manifest["files"].items() if file.startswith("tokenizer")}): key
        for key, manifest in manifests.items()
    }
    first, *others = by_files.values()
    for other in others:  # Another release of the library may save one vocabulary in other bytes.
        if _vocabulary(workspace, first, manifests[first]) != _vocabulary(workspace, other, manifests[other]):
            folders = " and ".join(workspace.store.url(data_path(key)) for key in (first, other))
            raise InputError(
                f"data.tokenizer: '{name}' changed under its name between the token files in {folders}. Give a folder "
                "that holds the version you want."
            )


def check_run_data(workspace: Workspace, manifests: Manifests, run: Run) -> list[str]:
    """Refuses corpora that cannot serve the run, and gives warnings about those that barely can."""
    spec = run.spec()
    data = spec.data
    keys = {source.setting: source.key(run.content_hashes) for source in all_sources(data)}
    trained = training_sources(data)
    evaluated = held_out_sources(data)
    for source in all_sources(data):
        manifest = manifests[keys[source.setting]]
        training = math.ceil(source.share * spec.train.batch) if source in trained else 0
        with source.blamed():
            _check_size(manifest, source.data, training, 2 if source in evaluated else 0)
        if manifest["tokenizer_size"] > spec.model.vocab_rows:
            raise InputError(
                f"model.vocab_rows is {spec.model.vocab_rows:,}, but the tokenizer '{data.tokenizer}' has "
                f"{manifest['tokenizer_size']:,} ids. Raise it, or set it to null."
            )
    _check_one_tokenizer(workspace, {key: manifests[key] for key in keys.values()}, data.tokenizer)
    warnings = []
    for source in trained:
        epochs = epochs_of(source, manifests, run)
        if epochs > _MANY_EPOCHS:
            name = source.name if data.mix else "the corpus"
            warnings.append(f"This budget repeats {name} {epochs:,.0f} times, so models may memorise it.")
    counts = [row_count(manifests[keys[source.setting]], "held_out", data) for source in evaluated]
    held_out = sum(held_out_quotas(counts, [source.share for source in evaluated]))
    return warnings + _too_few_to_evaluate(held_out, spec, run.metrics)


def _too_few_to_evaluate(held_out: int, spec: RunSpec, metrics: Sequence[Metric]) -> list[str]:
    samples = spec.eval.samples
    warnings = []
    if held_out < max(spec.eval.nelbo_rows, samples):
        warnings.append(f"Only {held_out:,} rows are held out, so the NELBO and the reference rows rest on those.")
    if spec.eval.prompt_tokens and held_out < samples:
        warnings.append(f"Only {held_out:,} rows are held out, so some of the {samples:,} samples share a prompt.")
    for metric in metrics:
        lack = why_no_distance(metric, samples, held_out) if metric.stage == "features" else None
        if lack:
            warnings.append(lack)
    return warnings


def publish_scorer(workspace: Workspace, location: str) -> str:
    """Copies a scorer's files into the workspace, so that other nodes need no hub, and gives their path."""
    folder = Path(location)
    manifest = {"files": {file.name: file_digest(file) for file in model_files(folder)}}
    path = f"scorers/{fingerprint(manifest['files'])}"  # As a node's copy is named, since that name is its revision.
    store = workspace.store
    is_damaged = isinstance(store, LocalStore) and not _match_their_checksums(store.folder / path, manifest)
    if is_damaged or store.read_json_if_valid(f"{path}/{MANIFEST}") is None:  # A node checks what it copies from S3.
        _publish(store, path, folder, manifest)
    return path
