"""A metric: the share of distinct character n-grams over all the samples."""

from langdit import plugins


class Options(plugins.Settings):
    n: int = 3


@plugins.metric("distinct", Options, label="Distinct n-grams", better="higher", scale="share", across_tokenizers=True)
def distinct(samples: list[plugins.Sample], options: Options) -> float:
    texts = [sample.text for sample in samples]
    grams = [text[start : start + options.n] for text in texts for start in range(len(text) - options.n + 1)]
    return len(set(grams)) / max(len(grams), 1)
