# Rows of a Markov chain, on which every figure has an exact answer. It needs no download.
base: laptop
data: {source: markov, length: 16}
eval: {samples: 2048, nelbo_rows: 2048, scorer: truth}
report: {metric: transition_kl}
