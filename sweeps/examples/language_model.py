"""A `LanguageModel` with no diffusion and no Transformer: each token is predicted from the one before."""

import torch
from torch import Tensor, nn

from langdit import plugins
from langdit.plugins import Batch, Draws, Features, Loss, Sampling, Vocabulary


@plugins.formulation("bigram")
class Bigram(plugins.LanguageModel):
    traits = plugins.Traits(uses_nfe=False)

    def __init__(self, spec: plugins.RunSpec) -> None:
        super().__init__(spec)
        self.table = nn.Embedding(spec.model.vocab_rows, spec.model.width)
        self.head = nn.Linear(spec.model.width, spec.model.vocab_rows)

    def before(self, tokens: Tensor) -> Features:
        return Features.of(self.table(nn.functional.pad(tokens[:, :-1], (1, 0), value=self.end_of_text)))

    def loss(self, batch: Batch, vocabulary: Vocabulary) -> Loss:
        weight = torch.full((len(batch.tokens),), 1 / (batch.size * self.spec.data.length), device=self.device)
        return Loss(vocabulary.loss(self.before(batch.tokens), batch.tokens, weight).total, {})

    def nelbo_terms(self, tokens: Tensor, t: Tensor, draws: Draws, vocabulary: Vocabulary) -> dict[str, Tensor]:
        return {"exact": vocabulary.cross_entropy(self.before(tokens), tokens).mean(-1)}

    def denoiser_calls(self, nfe: int) -> int:
        return self.spec.data.length

    def draw_samples(self, draws: Draws, vocabulary: Vocabulary, sampling: Sampling) -> Tensor:
        tokens = [torch.full((len(draws.rows), 1), self.end_of_text, device=self.device)]
        for u in torch.as_tensor(draws.precise_uniform("token", self.spec.data.length)).to(self.device).split(1, 1):
            tokens.append(vocabulary.draw(Features.of(self.table(tokens[-1])), u, sampling.temperature))
        return torch.cat(tokens[1:], dim=1)
