# Sized for one GPU: 330M tokens of OpenWebText a run. `langdit sweep plan` estimates the hours.
model: {width: 384, depth: 6, heads: 6, cond_width: 128, dropout: 0.1}
shortcut: {warmup: 500}
data:
  source: Skylion007/openwebtext
  max_documents: 400k
  held_out_last: 5k
  tokenizer: openai-community/gpt2
  length: 256
train: {steps: 10k, batch: 128, lr: 1e-3, betas: [0.9, 0.95], warmup: 250, decay: linear, decay_from: 50%, ema: 0.999, precision: bf16}
eval: {steps: [25%, 50%, 100%], samples: 512, nfe: 128, scorer: openai-community/gpt2-large}
resources: {device: cuda, threads: 2, compile: true, checkpoint_every: 2500}
