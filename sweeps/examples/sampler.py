"""A sampler: each step throws the old noise away, and adds fresh noise to the posterior mean."""

from torch import Tensor

from langdit import plugins


@plugins.sampler("renoise")
def renoise(
    model: plugins.Formulation, draws: plugins.Draws, vocabulary: plugins.Vocabulary, sampling: plugins.Sampling
) -> Tensor:
    levels, shape = model.sampling_levels(sampling.nfe), (model.spec.data.length, model.state_width)
    z, self_cond = draws.normal("start", *shape), None
    for call, gamma in enumerate(levels[:-1]):
        mean, self_cond = model.denoise(z, gamma, self_cond, vocabulary, sampling.temperature, None)
        z = plugins.add_noise(mean, levels[call + 1], draws.at(call).normal("step", *shape))
    return vocabulary.argmax(model.features(z, levels[-1], self_cond, vocabulary)[0])
