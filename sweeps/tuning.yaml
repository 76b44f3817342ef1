# Question: does the ladder hold when every rung gets the same search over learning rates?
# The grid spans the default rate of every scale but markov, whose 1e-2 lies above it.
# A rung's best is picked by held-out NELBO.
name: tuning
description: Does the ladder hold when every rung gets the same search over learning rates?
ladder: ladder.yaml
grid: {train.lr: [3e-4, 1e-3, 5e-3]}
