"""What the two baselines share: the network on a learned token embedding, with no noise level and no shortcut."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from langdit.config.cost_formulas import Cost
from langdit.config.settings import RunSpec
from langdit.formulations.language_model import LanguageModel
from langdit.model.cache import KeyValueCache
from langdit.model.counting import count_flops, count_parameters
from langdit.model.head.vocabulary import Vocabulary
from langdit.model.network import Network
from langdit.model.randomness import named


class Discrete(LanguageModel):
    """The base class of models whose input is token ids."""

    def __init__(self, spec: RunSpec, embedding_rows: int) -> None:
        super().__init__(spec)
        self.network = Network(spec)
        limit = 1 / math.sqrt(spec.model.width)
        table = torch.empty(embedding_rows, spec.model.width)
        self.embedding = nn.Parameter(named("embedding", table.uniform_, -limit, limit))

    def hidden(self, tokens: Tensor, vocabulary: Vocabulary, cache: KeyValueCache | None = None) -> Tensor:
        """Returns the head's input [B, L, d], from ids [B, L]."""
        h = functional.embedding(tokens, self.embedding)
        hidden: Tensor = self.network(h, None, vocabulary.precision.bfloat16_head, cache)[0]
        return hidden

    def counted_body(self) -> Cost:
        """Counts the parameters, and the FLOPs a token of one pass without the head."""
        tokens = torch.zeros(1, self.spec.data.length, dtype=torch.int64, device=self.device)
        flops = count_flops(lambda: self.hidden(tokens, self.vocabulary(plain=True)))
        return Cost(count_parameters(self), flops / tokens.numel())
