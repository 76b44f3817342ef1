# Question: do the changes transfer to the Plaid formulation, at an equal budget?
# Plaid keeps its own shortcut and gradient rules, so R5 and R6 do not apply. Rungs keep the ladder's numbers.
name: plaid
description: Do the changes transfer to the Plaid formulation, at an equal budget?
scale: laptop
seeds: [42, 43, 44]
set: {formulation.name: plaid}
ladder:
  P1: {}
  P2: {model.norm: rms}
  P3: {model.qk_norm: true}
  P4: {model.cond_factor: 2}
  P7: {self_cond.gate: confidence}
