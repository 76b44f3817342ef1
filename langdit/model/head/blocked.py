"""The vocabulary operations in blocks of n tokens, in working memory that does not grow with the number of tokens."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from langdit.model.head.blocked_logits import block_logits
from langdit.model.head.blocked_loss import blocked_loss
from langdit.model.head.logit_table import LogitTable
from langdit.model.head.vocabulary import Features, Precision, Regression, TokenLosses, Vocabulary

_BYTES_PER_LOGIT = {"cpu": 5, "cuda": 10}
_CPU_BLOCK_BYTES = 800 * 2**20
_MAX_GPU_BLOCK_BYTES = 12 * 2**30
_BLOCK_SHARE_OF_GPU = 1 / 6
_MAX_BLOCK_TOKENS = {"cpu": 1024, "cuda": 8192}
_LARGE_VOCABULARY_ROWS = 2**14
_MAPPED_CPU_LOGITS = 2**24
"""Blocks under 32 MiB would come from the heap, and fragment it: with half as many, the peak was 1.7 GiB higher."""
_MAPPED_PIECES_OF_GPU_BLOCK = 8
"""Autograd keeps several copies of the logits that a function is applied to, so it gets smaller blocks."""


def block_bytes(device: torch.device, gpu_share: float) -> int:
    """Returns the most memory that one block of logits may take on this device."""
    if device.type != "cuda":
        return _CPU_BLOCK_BYTES
    memory = torch.cuda.get_device_properties(device).total_memory * gpu_share
    return min(int(memory * _BLOCK_SHARE_OF_GPU), _MAX_GPU_BLOCK_BYTES)


def block_tokens(device: torch.device, gpu_share: float, vocabulary_rows: int) -> int:
    """Returns the number of tokens in a block: the largest power of two whose logits fit in `block_bytes`."""
    kind = "cuda" if device.type == "cuda" else "cpu"
    fitting = max(block_bytes(device, gpu_share) // (_BYTES_PER_LOGIT[kind] * vocabulary_rows), 1)
    most = _MAX_BLOCK_TOKENS[kind]
    if kind == "cpu" and vocabulary_rows > _LARGE_VOCABULARY_ROWS:
        most //= 2  # Its products are as fast, and its logits are much of a step's memory.
    return min(1 << (fitting.bit_length() - 1), most)


class BlockedVocabulary(Vocabulary):
    """A `Vocabulary` that holds the logits of only `block` tokens at a time. On a CPU, a tile has `tile` rows."""

    def __init__(
        self, head: nn.Linear, codebook: Tensor, detach: bool, precision: Precision, block: int, tile: int | None = None
    ) -> None:
        super().__init__(head, codebook, detach, precision)
        self.block = block
        self._table = LogitTable(head, codebook, precision, tile)

    def _operands(self, features: Features) -> tuple[Tensor, ...]:
        return torch.split(torch.cat(features, -1).flatten(0, -2), self.block)

    def _map_flat(self, function: Callable[..., Tensor], features: Features, *arguments: Tensor) -> Tensor:
        table = self._table
        size = self.block // _MAPPED_PIECES_OF_GPU_BLOCK
        if not self.codebook.is_cuda:
            size = min(self.block, _MAPPED_CPU_LOGITS // table.size)

        def of_block(operand: Tensor, weights: list[Tensor], *block: Tensor) -> tuple[Tensor, list[Tensor]]:
            logits, *weights = block_logits(table, operand, *weights)
            return function(logits, *block).clone(), weights  # A view of the logits would keep them in memory.

        bias = table.bias if self.head.bias is None else self.head.bias
        weights = [self.head.weight, bias, self.codebook.detach() if self.detach else self.codebook]
        operands = torch.cat(features, -1).flatten(0, 1)
        values = []
        for operand, *block in zip(*(each.split(max(size, 1)) for each in (operands, *arguments)), strict=True):
            value, weights = checkpoint(of_block, operand, weights, *block, use_reentrant=False)
            values.append(value)
        return torch.cat(values)

    def posterior_mean(self, features: Features, temperature: float | Tensor = 1.0) -> Tensor:
        if torch.is_grad_enabled():  # Each block's logits are dropped, and computed again in the backward pass.
            size = max(self.block // 2, 1) if self.codebook.is_cpu else self.block  # It keeps more for each logit.
            plain = super().posterior_mean
            blocks = (part.flatten(0, -2).split(size) for part in features)
            means = [
                checkpoint(plain, Features(*block), temperature, use_reentrant=False)
                for block in zip(*blocks, strict=True)
            ]
        else:
            means = [
                self._table.softmax(each, float(temperature), with_mean=True).mean for each in self._operands(features)
            ]
        return torch.cat(means).view_as(features.query)

    @torch.no_grad()
    def posterior(self, features: Features, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        blocks = [
            self._table.softmax(each, temperature, with_mean=True, with_entropy=True)
            for each in self._operands(features)
        ]
        entropy = torch.cat([block.entropy for block in blocks])
        mean = torch.cat([block.mean for block in blocks])
        return mean.view_as(features.query), entropy.view(features.query.shape[:-1])

    @torch.no_grad()
    def mean_and_cross_entropy(self, features: Features, tokens: Tensor) -> tuple[Tensor, Tensor]:
        pieces = zip(self._operands(features), tokens.reshape(-1, 1).split(self.block), strict=True)
        blocks = [self._table.softmax(operand, tokens=targets, with_mean=True) for operand, targets in pieces]
        mean = torch.cat([block.mean for block in blocks])
        return mean.view_as(features.query), torch.cat([block.cross_entropy for block in blocks]).view_as(tokens)

    @torch.no_grad()
    def cross_entropy(self, features: Features, tokens: Tensor, temperature: float = 1.0) -> Tensor:
        pieces = zip(self._operands(features), tokens.reshape(-1, 1).split(self.block), strict=True)
        blocks = [self._table.softmax(operand, temperature, tokens=targets) for operand, targets in pieces]
        return torch.cat([block.cross_entropy for block in blocks]).view_as(tokens)

    @torch.no_grad()
    def argmax(self, features: Features) -> Tensor:
        table = self._table
        winners = []
        for operand in self._operands(features):
            best = [(table.tile_logits(operand, rows, table.bias[rows]).max(1), rows.start) for rows in table.tiles]
            winning_tile = torch.stack([found.values for found, _ in best]).argmax(0, keepdim=True)
            winners.append(torch.stack([found.indices + start for found, start in best]).gather(0, winning_tile)[0])
        return torch.cat(winners).view(features.query.shape[:-1])

    @torch.no_grad()
    def draw(self, features: Features, uniform: Tensor, temperature: float = 1.0) -> Tensor:
        pieces = zip(self._operands(features), uniform.reshape(-1, 1).split(self.block), strict=True)
        return torch.cat([self._table.draw(*piece, temperature) for piece in pieces]).view_as(uniform)

    def loss(
        self, features: Features, tokens: Tensor, weight: Tensor, regression: Regression | None = None
    ) -> TokenLosses:
        return blocked_loss(self, self._table, self.block, features, tokens, weight, regression)
