# Question: do the two gates help because they adapt, or would a constant do as well?
name: gates
description: Do the two gates help because they adapt, or would a constant do as well?
ladder: ladder.yaml
variants:
  # The shortcut's multiplier, against the noise-dependent one (R6) and none (R5).
  shortcut-0.5: {from: R6, set: {shortcut.calibration: fixed, shortcut.value: 0.5}, versus: [R5]}
  shortcut-2: {from: R6, set: {shortcut.calibration: fixed, shortcut.value: 2}, versus: [R5]}
  shortcut-learned: {from: R6, set: {shortcut.calibration: learned}, versus: [R5]}
  # The feedback's weight, against confidence (R7) and none (R6).
  feedback-0.25: {from: R7, set: {self_cond.gate: fixed, self_cond.value: 0.25}, versus: [R6]}
  feedback-0.5: {from: R7, set: {self_cond.gate: fixed, self_cond.value: 0.5}, versus: [R6]}
  feedback-learned: {from: R7, set: {self_cond.gate: learned}, versus: [R6]}
  # The true weights at the wrong positions: the same amount of feedback, without its aim.
  shuffled: {from: R7, set: {self_cond.gate: shuffled}, versus: [R6]}
