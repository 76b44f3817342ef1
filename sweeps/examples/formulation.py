"""A Gaussian formulation from scratch: a narrow state, a fixed linear schedule, cross-entropy and Euler steps."""

import torch
from torch import Tensor, nn

from langdit import plugins


@plugins.formulation("linear")
class Linear(plugins.Formulation):
    def __init__(self, spec: plugins.RunSpec) -> None:
        super().__init__(spec, state_width=16)
        self.table = nn.Parameter(plugins.named("table", torch.randn, spec.model.vocab_rows, 16))
        self.input = plugins.named("input", nn.Linear, 32, spec.model.width)

    def codebook(self) -> Tensor:
        return nn.functional.normalize(self.table, dim=-1)

    def embed(self, z: Tensor, gamma: Tensor, self_cond: Tensor) -> Tensor:
        return torch.as_tensor(self.input(torch.cat([z, self_cond], dim=-1)))

    def noise_level(self, t: Tensor) -> tuple[Tensor, Tensor]:
        return 12 * t.double() - 6, torch.full_like(t.double(), 12)

    def loss(self, batch: plugins.Batch, vocabulary: plugins.Vocabulary) -> plugins.Loss:
        x, gamma = vocabulary.rows(batch.tokens), self.noise_level(batch.draws.uniform("t", 1)[:, 0])[0].float()
        z = plugins.add_noise(x, gamma, batch.draws.normal("noise", *x.shape[1:]))
        features, metrics = self.training_features(z, gamma, batch, vocabulary)
        weight = torch.full_like(gamma, 1 / (batch.size * x.shape[1]))
        return plugins.Loss(vocabulary.loss(features, batch.tokens, weight).total, metrics)

    def denoiser_calls(self, nfe: int) -> int:
        return nfe

    def transition(self, z: Tensor, mean: Tensor, gamma: Tensor, lower: Tensor, draws: plugins.Draws) -> Tensor:
        alpha, sigma = plugins.alpha_sigma(gamma)
        return plugins.add_noise(mean, lower, (z - alpha * mean) / sigma)
