# Question: does R7's gain over R1 change with the model's size?
# Shares are of the scale's own width and heads, so a head keeps its width. Every size has the scale's recipe.
name: sizes
description: Does R7's gain over R1 change with the model's size?
scale: laptop
seeds: [42, 43, 44]
ladder:
  R1: {}
  R7:                    # all six changes at once
    model.norm: rms
    model.qk_norm: true
    model.cond_factor: 2
    shortcut.detach: true
    shortcut.calibration: noise
    self_cond.gate: confidence
sizes:
  small: {model.width: 50%, model.heads: 50%}
  base: {}
  large: {model.width: 200%, model.heads: 200%}
