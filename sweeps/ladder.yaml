# Question: what does each of LangDiT's six changes add, in the paper's order? (Its Table 4.)
name: ladder
description: What does each of LangDiT's six changes add, in the paper's order?
scale: laptop
seeds: [42, 43, 44]
ladder:                  # each rung is the one before, plus its change
  R1: {}
  R2: {model.norm: rms}
  R3: {model.qk_norm: true}
  R4: {model.cond_factor: 2}
  R5: {shortcut.detach: true}
  R6: {shortcut.calibration: noise}
  R7: {self_cond.gate: confidence}
