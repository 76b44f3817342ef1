# About a minute a run on one core. It shows the machinery, and says little about a 334M model.
model: {width: 32, depth: 2, heads: 2, cond_width: 32, dropout: 0}
shortcut: {warmup: 50}
data: {source: sotu, tokenizer: bytes, length: 32, framing: false, held_out_every: 20}
train:
  steps: 2000
  batch: 32
  lr: 5e-3
  schedule_lr: 1e-2
  betas: [0.9, 0.95]
  warmup: 400
  decay: linear
  decay_from: 50%
  ema: 0.99
eval:
  steps: [25%, 50%, 100%]
  samples: 640       # A contrast's sampling error stays under 2%,
  nelbo_rows: 5120   # and a NELBO's error under 0.015.
  early_samples: 64
  nfe: 32
  scorer: distilbert/distilgpt2
resources: {checkpoint_every: 250}
# Per token, GenPPL ranks weak models backwards: gibberish breaks into many cheap tokens.
report: {metric: gen_ppl_byte}
