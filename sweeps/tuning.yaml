# Question: does the ladder hold when every rung gets the same search over learning rates?
# Each rung starts from the scale's rate, and goes on while its best is at an end. The best is chosen by held-out NELBO,
# at seeds that no result uses.
name: tuning
description: Does the ladder hold when every rung gets the same search over learning rates?
ladder: ladder.yaml
tune: {train.lr: {factor: 2, seeds: [1, 2], max_values: 7}}
