"""One pass of a causal language model over texts: their negative log-likelihood, and their features."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers.decoders import ByteLevel
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from langdit.config.settings import Protocol
from langdit.errors import InputError, first_line
from langdit.evaluation.metrics import Passage, Score, ScorerOutput
from langdit.model.fused import gelu
from langdit.model.head.blocked import block_tokens
from langdit.model.products import FastestLinearLayers, prefers_onednn

_CPU_BATCH_TOKENS = 384
_CPU_SOFTMAX_ROWS = 16
"""So many rows of logits stay in the cache."""
_TRIAL_TOKENS = 16
_ROUNDING = 1e-4
"""The share of the largest state by which a sound model's states may differ between two passes."""


class _EncodedPassage(NamedTuple):
    ids: list[int]
    first: int
    """Where the text starts, after any BOS and prompt."""
    added_space: bool
    """Whether its first token has a space that the text does not."""


def _speed_up_gpt2_layers(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is NewGELUActivation:  # It writes the same function as eight operations.
            layer.forward = gelu  # type: ignore[method-assign,assignment]
        elif type(layer) is Conv1D and prefers_onednn():  # The same values, laid out as oneDNN reads them fastest.
            layer.weight.data = layer.weight.data.T.contiguous().T


class Scorer:
    """A pretrained causal language model, such as GPT-2, that scores texts."""

    def __init__(self, folder: Path) -> None:
        """Raises InputError for a model that cannot be loaded, or whose scores would mean nothing."""
        self._name = f"the scorer in {folder}"
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load {self._name}: {first_line(error)}") from None
        model, report = loaded
        self._model = model.eval()
        if report["missing_keys"]:  # transformers would fill them with random numbers.
            raise InputError(f"{self._name} lacks weights, such as {min(report['missing_keys'])}.")
        _speed_up_gpt2_layers(self._model)
        self._batch_tokens = _CPU_BATCH_TOKENS
        self.context = getattr(self._model.config, "max_position_embeddings", None)
        self._byte_level = isinstance(self._tokenizer.backend_tokenizer.decoder, ByteLevel)
        self._added = {index: token.content for index, token in self._tokenizer.added_tokens_decoder.items()}
        bos = self._tokenizer.bos_token_id
        self.bos: int | None = bos if self._tokenizer("a")["input_ids"][:1] == [bos] else None
        """Its BOS token, if its tokenizer puts one first, as Llama's does and GPT-2's does not."""
        self._rows = min(len(layer.weight) for layer in (model.get_input_embeddings(), model.get_output_embeddings()))
        self._check_causal()
        # No trial can tell a classifier or a translator's decoder, which is causal too, from a weak language model.
        saved_as = model.config.architectures
        if report["unexpected_keys"] and saved_as and type(model).__name__ not in saved_as:
            raise InputError(
                f"{self._name} is a {saved_as[0]}, not a causal language model such as GPT-2. "
                f"Scoring would leave out some of its weights, such as {min(report['unexpected_keys'])}."
            )

    @torch.no_grad()
    def _check_causal(self) -> None:
        """Changes the second half of a row, which must leave the states of the first half as they were."""
        half = min(_TRIAL_TOKENS, self.context or _TRIAL_TOKENS) // 2
        row = np.random.default_rng(0).integers(self._rows, size=2 * half).tolist()
        changed = row[:half] + [(token + 1) % self._rows for token in row[half:]]
        (losses,), before = self._forward([row])
        _, after = self._forward([changed])
        if not losses.isfinite().all():
            raise InputError(f"{self._name} gives losses that are not finite, so its weights are damaged.")
        if (after - before)[:, :half].abs().max() > _ROUNDING * before[:, :half].abs().max():
            raise InputError(
                f"{self._name} sees ahead: its prediction of a token changes with that token and later ones. "
                "Choose a causal language model such as GPT-2."
            )

    def _check_rows(self, ids: Iterable[int]) -> None:
        last = max(ids, default=0)
        if last >= self._rows:
            raise InputError(
                f"{self._name} has no row for the token {self._tokenizer.convert_ids_to_tokens(last)!r}: its id is "
                f"{last:,}, and the model has {self._rows:,} rows. Remove the token from its tokenizer, or save the "
                "model again after resize_token_embeddings."
            )

    def check_vocabulary(self) -> None:
        """Refuses a scorer that has no row for a token which samples may hold, before there are any samples."""
        # Some sound models, such as Gemma 3, have no row for an added token that stands for an image.
        ordinary = self._tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False).values()
        roles = [getattr(self._tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad", "unk")]
        self._check_rows([*ordinary, *(token for token in roles if token is not None)])

    def to(self, device: torch.device, gpu_share: float = 1.0) -> "Scorer":
        """Moves the model to a device. On a GPU, its logits get the memory that a run keeps for its own."""
        self._model.to(device)
        rows = self._model.get_output_embeddings().weight.shape[0]
        self._batch_tokens = block_tokens(device, gpu_share, rows) if device.type == "cuda" else _CPU_BATCH_TOKENS
        return self

    def encode(self, text: str) -> list[int]:
        """Gives the scorer's own ids of a text, up to its context length."""
        return list(self._tokenizer(text, add_special_tokens=False)["input_ids"][: self.context])

    def cut(self, text: str, tokens: int) -> str:
        """The start of the text that its first so many tokens cover."""
        offsets = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        return text[: offsets[tokens - 1][1]]

    def shuffled(self, text: str, source: np.random.Generator) -> str:
        """The text with its tokens in a random order."""
        return str(self._tokenizer.decode(source.permutation(self.encode(text)).tolist()))

    def _encode_passage(self, passage: Passage) -> _EncodedPassage:
        """Tokenises prompt and text as one. A token that spans both is context."""
        whole = passage.prompt + passage.text
        encoded = self._tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True)
        ids = encoded["input_ids"]
        first = sum(start < len(passage.prompt) for start, _ in encoded["offset_mapping"])
        added_space = first == 0 and "".join(encoded.tokens()[:1]).startswith(("▁", "Ġ")) and whole[:1] != " "
        if self.context:  # A long prompt loses its start, down to half of the context, before the text loses its end.
            length = len(ids) if self.bos is None else len(ids) + 1
            cut = max(min(length - self.context, first - self.context // 2), 0)
            ids = ids[cut:]
            first -= cut
        if self.bos is not None and ids[:1] != [self.bos]:
            ids = [self.bos, *ids]
            first += 1
        return _EncodedPassage(ids[: self.context], first, added_space)

    def _bytes(self, token: int) -> int:
        """A token's UTF-8 bytes. Decoding it alone would miscount one that holds part of a character."""
        if token in self._added:
            return len(self._added[token].encode())
        piece: str = self._tokenizer.convert_ids_to_tokens(token)
        if self._byte_level:
            return len(piece)
        return 1 if re.fullmatch(r"<0x[0-9A-F]{2}>", piece) else len(piece.replace("▁", " ").encode())

    def _score(self, row: _EncodedPassage, losses: Tensor, protocol: Protocol) -> Score:
        """Sums the losses that the protocol counts. `losses` are those of the row's tokens after the first."""
        ids = row.ids
        eos = self._tokenizer.eos_token_id
        first_eos = ids.index(eos) if eos in ids else None
        positions = [
            at for at in range(max(row.first, 1), len(ids)) if protocol != "mdlm" or ids[at] != eos or at == first_eos
        ]
        size = sum(self._bytes(ids[at]) for at in positions)
        if row.added_space and row.first in positions:
            size -= 1
        return Score(float(losses[[at - 1 for at in positions]].sum()), len(positions), size)

    def _batches(self, rows: list[_EncodedPassage], batch: int | None) -> Iterator[list[int]]:
        """Indices of the rows that have text, by falling length, so that little is padding."""
        lengths = {index: len(row.ids) for index, row in enumerate(rows) if len(row.ids) > row.first}
        order = sorted(lengths, key=lambda index: -lengths[index])
        while order:
            size = batch or max(self._batch_tokens // lengths[order[0]], 1)
            yield order[:size]
            order = order[size:]

    def _forward(self, rows: list[list[int]]) -> tuple[Sequence[Tensor], Tensor]:
        """Each row's losses, and the last layer's states [B, T, width], on the CPU."""
        # Padding goes on the right, where a causal model cannot see it.
        ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(self._model.device)
        counts = [len(row) - 1 for row in rows]
        states = []
        followed = (torch.arange(ids.shape[1]) < torch.tensor(counts)[:, None]).to(ids.device)

        def before_head(_: object, inputs: tuple[Tensor]) -> Tensor:
            states.append(inputs[0])
            return inputs[0][followed][None]  # Padding and last tokens need no logits.

        with self._model.get_output_embeddings().register_forward_pre_hook(before_head), FastestLinearLayers():
            logits = self._model(ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0]
        size = _CPU_SOFTMAX_ROWS if logits.is_cpu else max(len(logits), 1)
        pieces = zip(logits.split(size), ids.roll(-1, 1)[followed].split(size), strict=True)
        losses = torch.cat([functional.cross_entropy(*piece, reduction="none") for piece in pieces])
        return losses.double().cpu().split(counts), states[0].cpu()

    @torch.no_grad()
    def read(self, passages: Sequence[Passage], protocol: Protocol, batch: int | None = None) -> list[ScorerOutput]:
        """Gives each passage's score and features. `batch` is the texts at once, by default as many as fit."""
        rows = [self._encode_passage(passage) for passage in passages]
        self._check_rows(token for row in rows for token in row.ids)
        outputs = [ScorerOutput()] * len(passages)
        for indices in self._batches(rows, batch):
            batch_losses, batch_states = self._forward([rows[index].ids for index in indices])
            for index, losses, states in zip(indices, batch_losses, batch_states, strict=True):
                own = states[rows[index].first : len(rows[index].ids)]
                features = functional.normalize(torch.stack([own.mean(0), own[-1]]), dim=-1)
                outputs[index] = ScorerOutput(self._score(rows[index], losses, protocol), features.numpy())
        return outputs


@lru_cache(maxsize=2)
def load_scorer(folder: Path) -> Scorer:
    """Loads a scorer once a process, however many runs and checkpoints it evaluates."""
    return Scorer(folder)
