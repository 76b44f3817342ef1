"""Trained models for use: `langdit.load`."""

import operator
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from langdit.config.content_hashes import is_hub_id
from langdit.config.settings import RunSpec
from langdit.data.hub import WEIGHT_FILES, fetch_folder
from langdit.data.tokenizer import Tokenizer, fetch_tokenizer, restore_tokenizer
from langdit.errors import InputError
from langdit.evaluation.model_evaluator import chunk_rows
from langdit.formulations.building import build, check_wiring
from langdit.formulations.gaussian.formulation import Formulation
from langdit.formulations.gaussian.released import read_release
from langdit.formulations.language_model import Given, LanguageModel, Sampling
from langdit.formulations.sampling import Sampler, draw
from langdit.model.randomness import Draws
from langdit.registry import table as registry
from langdit.registry.plugin_code import activate, active_digests, read_plugin
from langdit.training.checkpoint import SPEC_FILE, Checkpoint, require_checkpoint
from langdit.training.distributed import usable_device
from langdit.workspace.migrations.checkpoints import current_description
from langdit.workspace.runs.folder import MANIFEST, RunFolder
from langdit.workspace.runs.plugin_copies import stored_plugin
from langdit.workspace.stores.locations import open_store

_RELEASED_TOKENIZER, _RELEASED_ROWS = "openai-community/gpt2", 50257
Tokens = str | Sequence[int] | Tensor


class Model:
    """A trained model in evaluation mode, in float32. Its methods and `spec` are public."""

    def __init__(self, model: LanguageModel, tokenizer: Tokenizer | str | None, plugins: Collection[str] = ()) -> None:
        self._model = model.eval().requires_grad_(False)
        self._tokenizer, self._plugins = tokenizer, frozenset(plugins)
        self.spec: RunSpec = model.spec

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    def _gaussian(self, needed_for: str) -> Formulation:
        if not isinstance(self._model, Formulation):
            raise InputError(f"{needed_for} is a Gaussian state, and {self.spec.formulation.name} has none.")
        return self._model

    def _state(self, values: Any, name: str) -> Tensor:
        tensor, width = torch.as_tensor(values).to(self._model.device), self._gaussian(name).state_width
        if tensor.ndim != 3 or tensor.shape[2] != width:
            raise InputError(f"{name} must have the shape [rows, tokens, {width}], not {list(tensor.shape)}.")
        return tensor

    def logits(self, z: Tensor, gamma: Tensor | float, self_cond: Tensor | None = None) -> Tensor:
        """[rows, tokens, V] from the state z [rows, tokens, width] at the level gamma: one number, or one a row."""
        model, z = self._gaussian("z"), self._state(z, "z").float()
        levels = torch.as_tensor(gamma, dtype=z.dtype, device=z.device).flatten()
        if len(levels) not in (1, len(z)):
            raise InputError(f"gamma must be one number, or one for each of the {len(z)} rows.")
        vocabulary = model.vocabulary(plain=True)
        previous = None if self_cond is None else self._state(self_cond, "self_cond").float()
        return vocabulary.logits(model.features(z, levels, previous, vocabulary)[0])

    def sample(
        self,
        count: int,
        nfe: int | None = None,
        seed: int = 0,
        start: Tensor | None = None,
        *,
        temperature: float = 1.0,
        batch: int | None = None,
        sampler: str | None = None,
        prompt: Tokens | None = None,
        suffix: Tokens | None = None,
    ) -> Tensor:
        """Token ids [count, length]. Sample i depends on the seed and on i, not on `count` or `batch`.

        `start` replaces a Gaussian model's first state, [count, length, width]. `nfe` is by default the run's own, and
        `sampler` the formulation's. Every sample starts with `prompt` and ends with `suffix`, as text or ids, inside
        BOS and EOS if the model was trained with those.
        """
        model, nfe = self._model, self.spec.eval.nfe[0] if nfe is None else nfe
        size = chunk_rows(self.spec.data.length, model.device) if batch is None else batch
        for name, value in {"count": count, "nfe": nfe, "temperature": temperature, "batch": size}.items():
            if not value > 0:
                raise InputError(f"{name} must be above 0, not {value}.")
        start = None if start is None else self._state(start, "start")
        if start is not None and len(start) != count:
            raise InputError(f"start has {len(start)} rows, but {count} samples were asked for.")
        vocabulary, chosen, pieces = model.vocabulary(), self._sampler(sampler), []
        one = self._given(prompt, suffix, self.spec.data.length if start is None else start.shape[1])
        for first in range(0, count, size):
            draws = Draws(seed, 0, range(first, min(first + size, count)), model.device)
            given = None if one is None else Given(one.tokens.expand(len(draws.rows), -1), one.where)
            own_start = None if start is None else start[first : first + size]
            sampling = Sampling(nfe, temperature, start=own_start, given=given)
            pieces.append(draw(model, chosen, draws, vocabulary, sampling)[0].cpu())
        return torch.cat(pieces)

    def _ids(self, tokens: Tokens | None, name: str) -> list[int]:
        if isinstance(tokens, str):
            return self.encode(tokens)
        rows = self.spec.model.vocab_rows
        try:
            ids = [operator.index(token) for token in (() if tokens is None else tokens)]
        except TypeError:
            raise InputError(f"the {name} must be text, or one row of token ids.") from None
        if not all(0 <= token < rows for token in ids):
            raise InputError(f"the {name}'s token ids must be from 0 to {rows - 1}.")
        return ids

    def _given(self, prompt: Tokens | None, suffix: Tokens | None, length: int) -> Given | None:
        """For one row."""
        head, tail = self._ids(prompt, "prompt"), self._ids(suffix, "suffix")
        if not head and not tail:
            return None
        if tail and self.spec.traits.causal:
            raise InputError(f"{self.spec.formulation.name} generates from left to right, so it cannot take a suffix.")
        named = " and ".join(f"the {name}" for name, ids in (("prompt", head), ("suffix", tail)) if ids)
        if self.spec.data.framing and self.has_tokenizer:
            bos, eos = self._loaded_tokenizer().bos, self._loaded_tokenizer().eos
            head = [bos, *head] if head and head[0] != bos else head
            tail = [*tail, eos] if tail and tail[-1] != eos else tail
        if (room := length - len(head) - len(tail)) < 1:
            raise InputError(
                f"no token is left to generate: this model's rows have {length} tokens, and {length - room} go to "
                f"{named}. Shorten the text by {1 - room} or more."
            )
        where = [True] * len(head) + [False] * room + [True] * len(tail)
        device = self._model.device
        return Given(torch.tensor([head + [0] * room + tail], device=device), torch.tensor(where, device=device))

    def _sampler(self, name: str | None) -> Sampler | None:
        if name is None:
            return None
        try:
            part = registry.find("sampler", name.lower(), self._plugins)
            options = part.options()
        except ValueError as error:
            raise InputError(f"sampler '{name}': {' '.join(str(error).split())}") from None
        if part.traits.family != self.spec.traits.family:
            raise InputError(
                f"the sampler '{name}' is for {part.traits.family} models, and {self.spec.formulation.name} is not one."
            )
        return part, options

    def _loaded_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise InputError("this model comes without a tokenizer. Give one to `load`.")
        if isinstance(self._tokenizer, str):
            self._tokenizer = fetch_tokenizer(self._tokenizer)
        return self._tokenizer

    def encode(self, text: str) -> list[int]:
        """The ids of a text, without BOS or EOS."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError("the text is not valid Unicode. Give it as UTF-8.") from None
        return [int(token) for token in self._loaded_tokenizer().encode([text])[0]]

    def decode(self, ids: Tensor | Sequence[int], keep_special: bool = False) -> str:
        """The text of one row of ids."""
        return self._loaded_tokenizer().decode([int(token) for token in ids], keep_special)

    def padding_in(self, ids: Tensor | Sequence[int]) -> list[int]:
        """Those of a row's ids that stand for no text, which entropy leaves out."""
        distinct = sorted({int(token) for token in ids})
        return sorted(set(distinct).difference(self._loaded_tokenizer().without_padding(distinct)))


def _with_weights(
    spec: RunSpec, weights: dict[str, Tensor], where: object, end_of_text: int | None = None
) -> LanguageModel:
    model = build(spec, 0, end_of_text)
    try:
        model.load_state_dict(weights, strict=True)
    except RuntimeError as error:
        raise InputError(f"the weights in {where} do not fit their model: {' '.join(str(error).split())}") from None
    return model


def _activate_plugins(checkpoint: Checkpoint, described: dict[str, Any], trusted: bool) -> set[str]:
    """Gives their digests."""
    stored = {each.partition("/")[0]: each for each in described["plugin_ids"]}
    digests = {*described["plugins"].values(), *stored}
    if trusted:
        activate([stored_plugin(each, checkpoint.read, checkpoint.url) for each in described["plugin_ids"]])
    for digest in sorted(digests - active_digests()):
        parts = ", ".join(f"'{name}'" for name, owner in described["plugins"].items() if owner == digest)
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
    described = current_description(checkpoint.described())
    digests = _activate_plugins(checkpoint, described, trusted)
    try:
        with registry.preferring(digests):
            spec = RunSpec.model_validate(described["spec"])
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
    known = _RELEASED_TOKENIZER if spec.model.vocab_rows == _RELEASED_ROWS else None
    return _with_weights(spec, weights, folder), str(folder) if (folder / "tokenizer.json").exists() else known


def _open(path: str, step: int | None, trusted: bool) -> tuple[LanguageModel, Tokenizer | str | None]:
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


def load(
    path: str | Path,
    *,
    step: int | None = None,
    device: str = "cpu",
    plugins: Sequence[str | Path] = (),
    tokenizer: str | None = None,
    trust_stored_plugins: bool = False,
) -> Model:
    """Loads the averaged weights of a run or a checkpoint, or a released LangFlow model from a folder or hub id.

    A run gives its latest checkpoint unless `step` names another. Nothing in `path` is run as code, unless
    `trust_stored_plugins` allows the copy of its plugins that is stored there.
    """
    target = usable_device(str(device))
    given = [read_plugin(str(plugin), Path.cwd()) for plugin in plugins]
    activate(given)
    model, own_tokenizer = _open(str(path), step, trust_stored_plugins)
    if tokenizer is not None and Path(tokenizer).is_dir():
        tokenizer = str(Path(tokenizer).resolve())
    return Model(model.to(target), tokenizer or own_tokenizer, [plugin.digest for plugin in given])
