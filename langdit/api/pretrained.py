"""`langdit.load`, and the trained model that it returns."""

import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from langdit import registry
from langdit.api.model_files import OpenedModel, open_model
from langdit.config.evaluations import OWN_SAMPLER
from langdit.config.settings import RunSpec
from langdit.data.tokenizer import Tokenizer, fetch_tokenizer
from langdit.errors import InputError
from langdit.files import user_path
from langdit.formulations.gaussian.formulation import Formulation
from langdit.formulations.language_model import Given, Sampling
from langdit.formulations.sampling import Sampler, draw
from langdit.model.randomness import Draws
from langdit.registry.plugin_reads import announce_folder
from langdit.registry.plugin_search import read_plugin
from langdit.training.distributed import usable_device
from langdit.training.memory import chunk_rows

Tokens = str | Sequence[int] | Tensor


class Model:
    """A trained model in evaluation mode, in float32, as `langdit.load` returns it.

    Example:
        model = langdit.load("runs/trials/R7-seed42-1a2b3c4d")
        for ids in model.sample(4, prompt="The state of"):
            print(model.decode(ids))
    """

    def __init__(self, opened: OpenedModel) -> None:
        self._model = opened.model.eval().requires_grad_(False)
        self._tokenizer = opened.tokenizer
        self._plugins = opened.plugins
        self._sampling = opened.sampling
        self.spec: RunSpec = opened.model.spec
        """The settings that the model was trained with."""

    @property
    def has_tokenizer(self) -> bool:
        """Whether the model can take and give text. Without a tokenizer it works on ids alone."""
        return self._tokenizer is not None

    def _gaussian(self, needed_for: str) -> Formulation:
        if not isinstance(self._model, Formulation):
            raise InputError(f"{needed_for} is a Gaussian state, and {self.spec.formulation.name} has none.")
        return self._model

    def _state(self, values: Any, name: str) -> Tensor:
        tensor = torch.as_tensor(values).to(self._model.device)
        width = self._gaussian(name).state_width
        if tensor.ndim != 3 or tensor.shape[2] != width:
            raise InputError(f"{name} must have the shape [rows, tokens, {width}], not {list(tensor.shape)}.")
        return tensor

    def logits(self, z: Tensor, gamma: Tensor | float, self_cond: Tensor | None = None) -> Tensor:
        """Returns a Gaussian model's logits, [rows, tokens, V].

        Args:
            z: The noisy state, [rows, tokens, width].
            gamma: Its noise level: one number, or one a row.
            self_cond: The self-conditioning input, in the shape of `z`. By default it is zero.

        Example:
            logits = model.logits(torch.randn(1, 32, model.spec.model.width), gamma=0.5)
        """
        model = self._gaussian("z")
        z = self._state(z, "z").float()
        if self_cond is not None and not self.spec.traits.has_shortcut:
            raise InputError(f"{self.spec.formulation.name} has no self-conditioning, so it takes no self_cond.")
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
        seed: int | None = None,
        start: Tensor | None = None,
        *,
        temperature: float | None = None,
        batch: int | None = None,
        sampler: str | None = None,
        self_cond: str | None = None,
        prompt: Tokens | None = None,
        suffix: Tokens | None = None,
    ) -> Tensor:
        """Returns sampled token ids, [count, length]. Sample i depends on the seed and i, not on `count` or `batch`.

        `nfe`, `seed`, `temperature`, `sampler` and `self_cond` default to the run's `eval` settings of those names.

        Args:
            count: The number of samples.
            nfe: The sampler's budget of network calls.
            seed: The seed of the samples' noise.
            start: A Gaussian model's first state in place of noise, [count, length, width].
            temperature: What the logits are divided by.
            batch: The most samples to draw at once.
            sampler: A sampler's name, such as `heun`, or `own` for the formulation's own.
            self_cond: `plain`, or `weighted` by the run's gate.
            prompt: Text or ids that every sample starts with, after BOS if the model was trained with it.
            suffix: Text or ids that every sample ends with, before EOS if the model was trained with it.

        Example:
            ids = model.sample(4, nfe=64, prompt="The state of")
        """
        model = self._model
        defaults = self.spec.eval
        nfe = defaults.nfe[0] if nfe is None else nfe
        seed = defaults.seed if seed is None else seed
        temperature = defaults.temperature[0] if temperature is None else temperature
        self_cond = (self_cond or defaults.self_cond).lower()
        if self_cond not in ("plain", "weighted"):
            raise InputError(f"self_cond must be plain or weighted, not '{self_cond}'.")
        weighted = self_cond == "weighted" and self.spec.traits.has_shortcut
        size = chunk_rows(self.spec, model.device) if batch is None else batch
        for name, value in {"count": count, "nfe": nfe, "temperature": temperature, "batch": size}.items():
            if not value > 0:
                raise InputError(f"{name} must be above 0, not {value}.")
        start = None if start is None else self._state(start, "start")
        if start is not None and len(start) != count:
            raise InputError(f"start has {len(start)} rows, but {count} samples were asked for.")
        vocabulary = model.vocabulary()
        chosen = self._sampler(sampler)
        length = self.spec.data.length if start is None else start.shape[1]
        one_row = self._given(prompt, suffix, length)
        pieces = []
        for first in range(0, count, size):
            draws = Draws(seed, 0, range(first, min(first + size, count)), model.device)
            given = None if one_row is None else Given(one_row.tokens.expand(len(draws.rows), -1), one_row.where)
            own_start = None if start is None else start[first : first + size]
            sampling = Sampling(nfe, temperature, weighted, own_start, given)
            pieces.append(draw(model, chosen, draws, vocabulary, sampling)[0].cpu())
        return torch.cat(pieces)

    def _ids(self, tokens: Tokens | None, name: str) -> list[int]:
        if tokens is None:
            return []
        if isinstance(tokens, str):
            return self.encode(tokens)
        rows = self.spec.model.vocab_rows
        try:
            ids = [operator.index(token) for token in tokens]
        except TypeError:
            raise InputError(f"the {name} must be text, or one row of token ids.") from None
        if not all(0 <= token < rows for token in ids):
            raise InputError(f"the {name}'s token ids must be from 0 to {rows - 1}.")
        return ids

    def _given(self, prompt: Tokens | None, suffix: Tokens | None, length: int) -> Given | None:
        """Places the prompt and the suffix in one row of this length."""
        head = self._ids(prompt, "prompt")
        tail = self._ids(suffix, "suffix")
        if not head and not tail:
            return None
        if tail and self.spec.traits.causal:
            raise InputError(f"{self.spec.formulation.name} generates from left to right, so it cannot take a suffix.")
        named = " and ".join(f"the {name}" for name, ids in (("prompt", head), ("suffix", tail)) if ids)
        if self.spec.data.framing and self.has_tokenizer:
            tokenizer = self._loaded_tokenizer()
            if head and head[0] != tokenizer.bos:
                head = [tokenizer.bos, *head]
            if tail and tail[-1] != tokenizer.eos:
                tail = [*tail, tokenizer.eos]
        room = length - len(head) - len(tail)
        if room < 1:
            raise InputError(
                f"no token is left to generate: this model's rows have {length} tokens, and {length - room} go to "
                f"{named}. Shorten the text by {1 - room} or more."
            )
        where = [True] * len(head) + [False] * room + [True] * len(tail)
        device = self._model.device
        return Given(torch.tensor([head + [0] * room + tail], device=device), torch.tensor(where, device=device))

    def _sampler(self, name: str | None) -> Sampler | None:
        """The sampler of this name, or by default the run's. The run's sampler has the run's options."""
        recorded = self._sampling.get("sampler", OWN_SAMPLER)
        name = (name or recorded).lower()
        if name == OWN_SAMPLER:
            return None
        plugin_id = self._sampling["sampler_plugin"] if name == recorded else None
        digests = self._plugins | {plugin_id.partition("/")[0]} if plugin_id else self._plugins
        if plugin_id and not any(
            (part.kind, part.name) == ("sampler", name) for digest in digests for part in registry.parts_of(digest)
        ):
            raise InputError(
                f"this run's sampler, '{name}', comes from a plugin. Give that with --plugin or plugins=[…], or choose "
                f"another sampler, such as '{OWN_SAMPLER}'."
            )
        try:
            part = registry.find("sampler", name, digests)
            options = part.options.model_validate_json(self._sampling["sampler_options"] if name == recorded else "{}")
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
        """Returns the ids of a text, without BOS or EOS, as in `model.encode("The state of")`."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError("the text is not valid Unicode. Give it as UTF-8.") from None
        return [int(token) for token in self._loaded_tokenizer().encode([text])[0]]

    def decode(self, ids: Tensor | Sequence[int], keep_special: bool = False) -> str:
        """Returns the text of one row of ids, as in `model.decode(ids[0])`. `keep_special` keeps BOS and EOS in it."""
        return self._loaded_tokenizer().decode([int(token) for token in ids], keep_special)

    def padding_in(self, ids: Tensor | Sequence[int]) -> list[int]:
        """Returns those of a row's ids that stand for no text, which entropy leaves out."""
        distinct = sorted({int(token) for token in ids})
        return sorted(set(distinct).difference(self._loaded_tokenizer().without_padding(distinct)))


def load(
    path: str | Path,
    *,
    step: int | None = None,
    device: str = "cpu",
    plugins: Sequence[str | Path] = (),
    tokenizer: str | None = None,
    trust_stored_plugins: bool = False,
) -> Model:
    """Loads a trained model: the averaged weights of a run or a checkpoint, or a released LangFlow model.

    Args:
        path: A run's folder, a checkpoint, or a released model's folder or hub id.
        step: Which of a run's checkpoints to load. By default it is the latest.
        device: `cpu`, `cuda` or `cuda:N`.
        plugins: The files or modules of the plugins that the model was trained with, or that hold samplers.
        tokenizer: A tokenizer's folder or hub id, in place of the model's own.
        trust_stored_plugins: Whether to run the copy of its plugins in `path`. Nothing else there is run as code.

    Example:
        model = langdit.load("runs/trials/R7-seed42-1a2b3c4d", step=1000)
        print(model.decode(model.sample(1)[0]))
    """
    announce_folder(user_path(path))
    target = usable_device(str(device))
    given = [read_plugin(str(plugin), Path.cwd()) for plugin in plugins]
    opened = open_model(str(path), step, given, trust_stored_plugins)
    if tokenizer is not None and user_path(tokenizer).is_dir():
        tokenizer = str(user_path(tokenizer))
    return Model(opened._replace(model=opened.model.to(target), tokenizer=tokenizer or opened.tokenizer))
