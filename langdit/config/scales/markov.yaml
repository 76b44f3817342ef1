# About 30 s a run on one core, on rows of a Markov chain. Every figure has an exact answer, and nothing is downloaded.
base: laptop
data: {source: markov, length: 16}
# A step this small costs mostly overhead, so fewer and larger ones learn more in the time.
train: {steps: 800, batch: 64, lr: 1e-2, warmup: 160}
eval: {steps: [50%, 100%], samples: 1024, nelbo_rows: 2048, scorer: truth}
resources: {checkpoint_every: 400}
report: {metric: transition_kl}
