# The laptop scale cut to seconds a run, for checking a change.
base: laptop
shortcut: {warmup: 10}
train: {steps: 40, warmup: 10}
eval: {steps: [100%], samples: 16, nfe: 8, nelbo_rows: 64}
resources: {checkpoint_every: 20}
