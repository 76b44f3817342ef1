"""A small LangFlow's loss on a CPU, from a recording of its two passes and their gradients."""

from functools import partial
from typing import cast

import torch
from torch import Tensor

from langdit.formulations.gaussian.feedback import Feedback, choose_feedback, fed_back
from langdit.formulations.gaussian.langflow import LangFlow, loss_of, noised
from langdit.formulations.language_model import Batch, LanguageModel, Loss
from langdit.model.counting import count_parameters
from langdit.model.gates import ShuffledGate
from langdit.model.head.vocabulary import Vocabulary
from langdit.model.randomness import Draws
from langdit.model.recording import Compiled, Recording, Replayed

# A larger model gains little, and takes longer to record with every block.
_MOST_LOGITS, _MOST_PARAMETERS, _MOST_DEPTH = 2**22, 2**21, 4


class RecordedLoss:
    """The lookup stays outside, since a compiler's threads would add up its gradient in any order."""

    def __init__(self, model: LangFlow) -> None:
        self._model, self._compiles = model, model.spec.resources.compile
        self.recordings: dict[tuple[int, int, int], Recording] = {}

    def __call__(self, batch: Batch, vocabulary: Vocabulary) -> Loss:
        z, gamma = noised(self._model, batch, vocabulary)
        feedback = choose_feedback(self._model, batch)
        shape = len(z), len(feedback.positions), feedback.chosen
        if shape not in self.recordings:
            kind = Compiled if self._compiles else Replayed
            counts = feedback._replace(draws=cast(Draws, None))  # A gate that draws must fail, and not repeat these.
            self.recordings[shape] = kind(partial(self._loss, counts), list(self._model.parameters()))
        inputs = z, gamma, batch.tokens.contiguous(), feedback.positions, z.new_tensor(batch.ramp), vocabulary.codebook
        return Loss(*self.recordings[shape](batch.draws.step, *inputs))

    def _loss(
        self, counts: Feedback, z: Tensor, gamma: Tensor, tokens: Tensor, rows: Tensor, ramp: Tensor, codebook: Tensor
    ) -> Loss:
        """It reads no seed and no step. The vocabulary is made here, or its table would be a constant."""
        model, vocabulary = self._model, self._model.vocabulary(codebook, plain=self._compiles)
        features, metrics = fed_back(model, z, gamma, counts._replace(positions=rows), cast(float, ramp), vocabulary)
        return loss_of(model, features, metrics, gamma, tokens, counts.batch_size, vocabulary)


def recorded_loss(model: LanguageModel) -> RecordedLoss | None:
    """None for a model that has to run as it is written. The shuffled gate draws on the host, and a plugin may."""
    spec = model.spec
    if type(model) is not LangFlow or spec.plugin_ids or isinstance(model.network.gate, ShuffledGate):
        return None
    logits = spec.train.batch * spec.data.length * spec.model.vocab_rows
    small = logits <= _MOST_LOGITS and count_parameters(model) <= _MOST_PARAMETERS and spec.model.depth <= _MOST_DEPTH
    in_float32 = spec.train.precision == "fp32" and model.embedding.dtype == torch.float32
    return RecordedLoss(model) if small and in_float32 and model.device.type == "cpu" else None
