"""Reads a model from a run's folder, a checkpoint, or a LangFlow release."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import Tensor

from langdit import registry
from langdit.config.content_hashes import is_hub_id
from langdit.config.settings import RunSpec
from langdit.data.hub import WEIGHT_FILES, fetch_folder
from langdit.data.tokenizer import Tokenizer, restore_tokenizer
from langdit.errors import InputError
from langdit.formulations.building import build, check_wiring
from langdit.formulations.gaussian.released import read_release
from langdit.formulations.language_model import LanguageModel
from langdit.registry.plugin_code import activate, active_digests
from langdit.training.checkpoint import SPEC_FILE, Checkpoint, require_checkpoint
from langdit.workspace.migrations.checkpoints import current_description
from langdit.workspace.run_folders.folder import MANIFEST, RunFolder
from langdit.workspace.run_folders.plugin_copies import stored_plugin
from langdit.workspace.stores.locations import open_store

_LANGFLOW_TOKENIZER = "openai-community/gpt2"
_LANGFLOW_ROWS = 50257


def _with_weights(
    spec: RunSpec, weights: dict[str, Tensor], where: object, end_of_text: int | None = None
) -> LanguageModel:
    model = build(spec, 0, end_of_text)
    try:
        model.load_state_dict(weights, strict=True)
    except RuntimeError as error:
        raise InputError(f"the weights in {where} do not fit their model: {' '.join(str(error).split())}") from None
    return model


def _activate_plugins(checkpoint: Checkpoint, description: dict[str, Any], trusted: bool) -> set[str]:
    """Makes sure that the checkpoint's plugins are loaded, and returns their digests."""
    stored = {each.partition("/")[0]: each for each in description["plugin_ids"]}
    digests = {*description["plugins"].values(), *stored}
    if trusted:
        activate([stored_plugin(each, checkpoint.read, checkpoint.url) for each in description["plugin_ids"]])
    for digest in sorted(digests - active_digests()):
        parts = ", ".join(f"'{name}'" for name, owner in description["plugins"].items() if owner == digest)
        advice = "Give that plugin, exactly as it was in training, with --plugin or plugins=[…]."
        if digest in stored:
            advice += (
                f" Or read the copy in {checkpoint.url}/plugins/{digest}, and allow it with --trust-stored-plugins "
                "or trust_stored_plugins=True."
            )
        raise InputError(
            f"{checkpoint.url} uses the part {parts} from a plugin, and a checkpoint never imports code unasked. "
            + advice
        )
    return digests


def _from_checkpoint(checkpoint: Checkpoint, trusted: bool) -> tuple[LanguageModel, Tokenizer]:
    description = current_description(checkpoint.description())
    digests = _activate_plugins(checkpoint, description, trusted)
    try:
        with registry.preferring(digests):
            spec = RunSpec.model_validate(description["spec"])
    except ValidationError as error:
        setting = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(
            f"{checkpoint.url} sets {setting} in a way that this version does not know. Upgrade langdit."
        ) from None
    tokenizer = restore_tokenizer(checkpoint.tokenizer_files())
    model = _with_weights(spec, checkpoint.tensors("ema"), checkpoint.url, tokenizer.eos)
    check_wiring(model)
    return model, tokenizer


def _from_release(folder: Path) -> tuple[LanguageModel, str | None]:
    spec, weights = read_release(folder)
    model = _with_weights(spec, weights, folder)
    if (folder / "tokenizer.json").exists():
        return model, str(folder)
    if spec.model.vocab_rows == _LANGFLOW_ROWS:
        return model, _LANGFLOW_TOKENIZER
    return model, None


def open_model(path: str, step: int | None, trusted: bool) -> tuple[LanguageModel, Tokenizer | str | None]:
    """Returns the model at `path` with its tokenizer, or with where to fetch that from. See `langdit.load`."""
    parent, _, name = open_store(path).root.rpartition("/")
    store = open_store(parent or "/")
    names = store.children(name)
    if "run.json" in names or "state.json" in names:
        run = RunFolder(store, name)
        chosen = max(run.checkpoint_steps(), default=None) if step is None else step
        if chosen is None:
            raise InputError(f"the run {path} has no checkpoint yet.")
        require_checkpoint(run, chosen, "--step")
        return _from_checkpoint(Checkpoint.of(run, chosen), trusted)
    if step is not None:
        raise InputError(f"a step can be chosen only in a run's folder, which {path} is not.")
    if MANIFEST in names or SPEC_FILE in names:
        return _from_checkpoint(Checkpoint(store, name), trusted)
    if "config.json" in names and "://" not in path:
        return _from_release(Path(store.url(name)))
    if not names and "/" in path and is_hub_id(path) and not Path(path.partition("/")[0]).exists():
        return _from_release(fetch_folder(path, "model", WEIGHT_FILES))
    raise InputError(f"{path} is not a run's folder, a checkpoint, a released LangFlow folder or a hub id.")
