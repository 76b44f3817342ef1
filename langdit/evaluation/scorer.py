"""The negative log-likelihood of texts under a causal language model."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from tokenizers.decoders import ByteLevel
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from langdit.errors import InputError, first_line
from langdit.evaluation.metrics import Score
from langdit.model.blocked import block_tokens
from langdit.model.products import FastestLinearLayers
from langdit.spec.settings import Protocol

_CPU_BATCH_TOKENS = 384


class Scorer:
    def __init__(self, folder: Path) -> None:
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the scorer in {folder}: {first_line(error)}") from None
        self._model, report = loaded[0].eval(), loaded[1]
        if report["missing_keys"]:  # transformers would fill them with random numbers.
            raise InputError(f"the scorer in {folder} lacks weights, such as {min(report['missing_keys'])}.")
        self._batch_tokens = _CPU_BATCH_TOKENS
        self._context = getattr(self._model.config, "max_position_embeddings", None)
        self._byte_level = isinstance(self._tokenizer.backend_tokenizer.decoder, ByteLevel)
        self._added = {index: token.content for index, token in self._tokenizer.added_tokens_decoder.items()}

    def to(self, device: torch.device, gpu_share: float = 1.0) -> "Scorer":
        """On a GPU, its logits get the memory that a run keeps for its own."""
        self._model.to(device)
        rows = self._model.get_output_embeddings().weight.shape[0]
        self._batch_tokens = block_tokens(device, gpu_share, rows) if device.type == "cuda" else _CPU_BATCH_TOKENS
        return self

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False)["input_ids"][: self._context])

    def _bytes(self, token: int) -> int:
        """A token's UTF-8 bytes. Decoding it alone would miscount one that holds part of a character."""
        if token in self._added:
            return len(self._added[token].encode())
        piece: str = self._tokenizer.convert_ids_to_tokens(token)
        if self._byte_level:
            return len(piece)
        return 1 if re.fullmatch(r"<0x[0-9A-F]{2}>", piece) else len(piece.replace("▁", " ").encode())

    def _scored_positions(self, ids: list[int], protocol: Protocol) -> list[int]:
        eos = self._tokenizer.eos_token_id
        first_eos = ids.index(eos) if eos in ids else None
        return [at for at in range(1, len(ids)) if protocol != "mdlm" or ids[at] != eos or at == first_eos]

    def _batches(self, rows: list[list[int]], batch: int | None) -> Iterator[list[int]]:
        """Indices of the rows with something to score, by falling length, so that little is padding."""
        order = sorted((index for index, row in enumerate(rows) if len(row) > 1), key=lambda index: -len(rows[index]))
        while order:
            size = batch or max(self._batch_tokens // len(rows[order[0]]), 1)
            yield order[:size]
            order = order[size:]

    @torch.no_grad()
    def score(self, texts: Sequence[str], protocol: Protocol, batch: int | None = None) -> list[Score]:
        rows, scores = [self.encode(text) for text in texts], [Score()] * len(texts)
        for indices in self._batches(rows, batch):
            # Padding goes on the right, where a causal model cannot see it.
            ids = pad_sequence([torch.tensor(rows[index]) for index in indices], batch_first=True).to(
                self._model.device
            )
            inputs = ids[:, :-1]
            with FastestLinearLayers():
                logits = self._model(inputs, attention_mask=torch.ones_like(inputs), use_cache=False).logits
            losses = functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none")
            for index, row_losses in zip(indices, losses.view_as(inputs).double().cpu(), strict=True):
                positions = self._scored_positions(rows[index], protocol)
                loss = float(row_losses[[at - 1 for at in positions]].sum())
                scores[index] = Score(loss, len(positions), sum(self._bytes(rows[index][at]) for at in positions))
        return scores


@lru_cache(maxsize=2)
def load_scorer(folder: Path) -> Scorer:
    """Once a process, however many runs and checkpoints it evaluates."""
    return Scorer(folder)
