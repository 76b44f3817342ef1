# Question: how far does each formulation get with longer training and more sampling steps? (The paper's Table 3.)
# These runs differ in length and schedule, so they are reported side by side and never contrasted.
# Training is four times as long as the scale's: 1M steps at paper scale, where 45% is step 450,000.
name: extended
description: How far does each formulation get with longer training and more sampling steps?
ladder: ladder.yaml
set:
  train.steps: 400%
  eval.nfe: [100%, 800%]
  eval.every: null
  report.step: null
variants:
  langflow-base:
    from: R7
    compare: false
    set: {train.decay: none, train.stop_at: 45%, eval.steps: [45%]}
  langflow-extended:
    from: langflow-base
    compare: false
    set:
      train.continue_from: {variant: langflow-base, step: 45%}
      train.decay: cosine
      train.decay_from: 27%
      train.stop_at: 66%
      eval.steps: [66%]
  plaid-base:
    from: R4
    compare: false
    set: {formulation.name: plaid, self_cond.gate: confidence, train.decay: none, train.stop_at: 25%, eval.steps: [25%]}
  plaid-extended:
    from: plaid-base
    compare: false
    set:
      train.continue_from: {variant: plaid-base, step: 25%}
      train.warmup_from: 25%
      train.decay: cosine
      train.decay_from: null     # from the end of the new warm-up
      train.ema: 0.999
      train.stop_at: 52%
      eval.steps: [52%]
