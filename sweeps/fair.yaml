# Question: does R7's gain survive when R1 has as many parameters, and each gets the same search over learning rates?
# Runs are shared with the sweep tuning.
name: fair
description: Does R7's gain survive when R1 has as many parameters, and each gets the same search over learning rates?
ladder: ladder.yaml
variants:
  R1-wide: {from: R1, match: {parameters: R7, by: model.ff_width}, versus: [R7]}
tune: {train.lr: {factor: 2, seeds: [1, 2], max_values: 7}}
