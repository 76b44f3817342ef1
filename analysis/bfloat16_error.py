"""The error that bfloat16 puts into LangFlow's shortcut, against float64, across the schedule at paper width.

The head is zero, as at the start of training, so the shortcut is all there is to the logits.
"""

import torch
from torch import Tensor, nn

from langdit.formulations.gaussian.codebook import normalise_rows
from langdit.formulations.gaussian.langflow import GumbelSchedule
from langdit.formulations.gaussian.noise import add_noise, alpha_sigma
from langdit.model.head.blocked import BlockedVocabulary
from langdit.model.head.vocabulary import Features, Precision
from langdit.model.layers import ZeroLinear

WIDTH = 768
ROWS = 16384
TOKENS = 256

torch.manual_seed(0)
torch.set_grad_enabled(False)
codebook = normalise_rows(torch.empty(ROWS, WIDTH).uniform_(-1, 1), 0.1 * WIDTH**0.5)
head: nn.Linear = ZeroLinear(1, ROWS)
tokens = torch.randint(ROWS, (1, TOKENS))
vocabulary = BlockedVocabulary(head, codebook, False, Precision(True, True), block=256)


def cross_entropy(logits: Tensor) -> Tensor:
    return -logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


print(
    "| γ | Largest logit | Cross-entropy error, worst token | The same with bfloat16 logits | Error of x̂, worst token |"
)
print("|---:|---:|---:|---:|---:|")
for gamma in GumbelSchedule(0.118, 0.852, 1.0).gamma(torch.tensor([1e-5, 0.1, 0.5, 0.9, 1 - 1e-5])):
    alpha, sigma = alpha_sigma(gamma.float())
    query = alpha / sigma**2 * add_noise(codebook[tokens], gamma, torch.randn(1, TOKENS, WIDTH))
    features = Features(torch.zeros(1, TOKENS, 1), query)
    logits = query.double() @ codebook.double().T
    exact = cross_entropy(logits)
    our_error = (vocabulary.cross_entropy(features, tokens) - exact).abs().max()
    rounding_error = (cross_entropy(logits.bfloat16().double()) - exact).abs().max()
    exact_mean = logits.softmax(-1) @ codebook.double()
    mean_error = (vocabulary.posterior_mean(features) - exact_mean).norm(dim=-1).max() / codebook[0].norm()
    print(f"| {gamma:.1f} | {logits.max():.1f} | {our_error:.1e} | {rounding_error:.1e} | {mean_error:.2%} |")
