# Question: what do the worked examples of plugins do? One of each kind, stacked as rungs.
name: examples
description: What do the worked examples of plugins do?
ladder: ladder.yaml
plugins:
  - examples/attention.py
  - examples/block.py
  - examples/norm.py
  - examples/shortcut_and_gate.py
  - examples/optimizer.py
  - examples/sampler.py
  - examples/metric.py
  - examples/probe.py
  - examples/formulation.py
  - examples/language_model.py
set: {eval.metrics: [distinct], eval.probes: [loss_by_noise, residual]}
rungs:
  attention: {model.attention: alibi}
  block: {model.block: parallel}
  norm: {model.norm: tanh}
  gates: {shortcut.calibration: linear, self_cond.gate: threshold}
  optimizer: {train.optimizer: rmsprop}
  sampler: {eval.sampler: renoise}
variants:
  linear: {from: R1, set: {formulation.name: linear}}
  bigram: {from: R1, set: {formulation.name: bigram}}
