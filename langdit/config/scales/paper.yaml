# The paper's model, data and protocol. Its optimiser is not known, so this is LangFlow's.
model: {width: 768, depth: 12, heads: 12, cond_width: 128, dropout: 0.1, vocab_rows: 151936}
shortcut: {warmup: 5000}
data: {source: Skylion007/openwebtext, held_out_last: 100k, tokenizer: Qwen/Qwen3-0.6B-Base, length: 1024}
train: {steps: 250k, batch: 512, lr: 3e-4, betas: [0.9, 0.999], warmup: 2500, ema: 0.9999, precision: bf16}
eval: {every: 10k, samples: 1024, nfe: 128, scorer: openai-community/gpt2-large}
resources: {device: cuda, threads: 2, compile: true, checkpoint_every: 500}
report: {step: 50k}
