"""Reads a model from a run's folder, a checkpoint, or a LangFlow release."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from torch import Tensor

from langdit import registry
from langdit.config.content_hashes import is_hub_id
from langdit.config.settings import RunSpec
from langdit.data.hub import WEIGHT_FILES, fetch_folder
from langdit.data.tokenizer import Tokenizer, restore_tokenizer
from langdit.errors import InputError
from langdit.formulations.building import build, check_wiring
from langdit.formulations.gaussian.released import RELEASED_ROWS, read_release
from langdit.formulations.language_model import LanguageModel
from langdit.registry.plugin import Plugin
from langdit.registry.plugin_code import activate, active_digests
from langdit.registry.plugin_search import grouped
from langdit.training.checkpoint import SPEC_FILE, Checkpoint, require_checkpoint
from langdit.workspace.migrations.checkpoints import current_description
from langdit.workspace.run_folders.folder import MANIFEST, RunFolder
from langdit.workspace.run_folders.plugin_copies import stored_plugin
from langdit.workspace.stores.locations import open_store

_LANGFLOW_TOKENIZER = "openai-community/gpt2"


def _with_weights(
    spec: RunSpec, weights: dict[str, Tensor], where: object, end_of_text: int | None = None
) -> LanguageModel:
    model = build(spec, 0, end_of_text)
    try:
        model.load_state_dict(weights, strict=True)
    except RuntimeError as error:
        raise InputError(f"the weights in {where} do not fit their model: {' '.join(str(error).split())}") from None
    return model


class OpenedModel(NamedTuple):
    """A model as it was read."""

    model: LanguageModel
    tokenizer: Tokenizer | str | None
    """Its tokenizer, or where to fetch that from."""
    plugins: frozenset[str]
    """The digests of its own plugins, and of those that were given."""
    sampling: Mapping[str, Any]
    """The sampler that its run was evaluated with, as in an `Evaluation`. Empty if that was not recorded."""


def _activate_given(given: Sequence[Plugin]) -> frozenset[str]:
    """Loads plugins that are no part of the model, such as samplers. They read their files where those are."""
    plugins = grouped(given)
    activate(plugins, access="in place")
    return frozenset(plugin.digest for plugin in plugins)


def _activate_plugins(
    checkpoint: Checkpoint, description: dict[str, Any], given: Sequence[Plugin], trusted: bool
) -> frozenset[str]:
    """Makes sure that the checkpoint's plugins and the given ones are loaded, and returns their digests.

    A stored plugin runs, with the checkpoint's copy of its files, if all of its source equals source that was given.
    """
    stored = [stored_plugin(each, checkpoint.read, checkpoint.url) for each in description["plugin_ids"]]
    digests = {*description["plugins"].values(), *(plugin.digest for plugin in stored)}
    of_model = digests | {member.source_digest for plugin in stored for member in plugin.members}
    others = _activate_given([plugin for plugin in given if plugin.source_digest not in of_model])
    allowed = {member.source_digest for plugin in grouped(given) for member in plugin.members}
    runnable = [each for each in stored if trusted or all(one.source_digest in allowed for one in each.members)]
    without_copy = digests - {plugin.digest for plugin in stored}
    runnable += [plugin for plugin in given if plugin.digest in without_copy]
    activate(runnable, checkpoint.download, access="any")
    for digest in sorted(digests - active_digests()):
        parts = ", ".join(f"'{name}'" for name, owner in description["plugins"].items() if owner == digest)
        advice = "Give that plugin, exactly as it was and with the same helper modules, with --plugin or plugins=[…]."
        if digest not in without_copy:
            advice += (
                f" Or read the copy in {checkpoint.url}/plugins, and allow it with --trust-stored-plugins "
                "or trust_stored_plugins=True."
            )
        raise InputError(
            f"{checkpoint.url} uses the part {parts} from a plugin, and a checkpoint never imports code unasked. "
            + advice
        )
    return others | digests


def _from_checkpoint(checkpoint: Checkpoint, given: Sequence[Plugin], trusted: bool) -> OpenedModel:
    description = current_description(checkpoint.description())
    digests = _activate_plugins(checkpoint, description, given, trusted)
    try:
        with registry.preferring(description["plugins"].values()):
            spec = RunSpec.model_validate(description["spec"])
    except ValidationError as error:
        setting = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(
            f"{checkpoint.url} sets {setting} in a way that this version does not know. Upgrade langdit."
        ) from None
    tokenizer = restore_tokenizer(checkpoint.tokenizer_files())
    model = _with_weights(spec, checkpoint.tensors("ema"), checkpoint.url, tokenizer.eos)
    check_wiring(model)
    return OpenedModel(model, tokenizer, digests, description["sampling"])


def _from_release(folder: Path, given: Sequence[Plugin]) -> OpenedModel:
    spec, weights = read_release(folder)
    model = _with_weights(spec, weights, folder)
    tokenizer = _LANGFLOW_TOKENIZER if spec.model.vocab_rows == RELEASED_ROWS else None
    if (folder / "tokenizer.json").exists():
        tokenizer = str(folder)
    return OpenedModel(model, tokenizer, _activate_given(given), {})


def open_model(path: str, step: int | None, given: Sequence[Plugin], trusted: bool) -> OpenedModel:
    """Reads the model at `path`, and loads its plugins and the `given` ones. See `langdit.load`."""
    parent, _, name = open_store(path).root.rpartition("/")
    store = open_store(parent or "/")
    names = store.children(name)
    if "run.json" in names or "state.json" in names:
        run = RunFolder(store, name)
        chosen = max(run.checkpoint_steps(), default=None) if step is None else step
        if chosen is None:
            raise InputError(f"the run {path} has no checkpoint yet.")
        require_checkpoint(run, chosen, "--step")
        return _from_checkpoint(Checkpoint.of(run, chosen), given, trusted)
    if step is not None:
        raise InputError(f"a step can be chosen only in a run's folder, which {path} is not.")
    if MANIFEST in names or SPEC_FILE in names:
        return _from_checkpoint(Checkpoint(store, name), given, trusted)
    if "config.json" in names and "://" not in path:
        return _from_release(Path(store.url(name)), given)
    if not names and "/" in path and is_hub_id(path) and not Path(path.partition("/")[0]).exists():
        return _from_release(fetch_folder(path, "model", WEIGHT_FILES), given)
    raise InputError(f"{path} is not a run's folder, a checkpoint, a released LangFlow folder or a hub id.")
