# Question: does R7's gain survive at matched entropy, and under MMD and MAUVE? It trains nothing that the ladder has.
name: quality
description: Does R7's gain survive at matched entropy, and under MMD and MAUVE?
ladder: ladder.yaml
set:
  eval.steps: [100%]
  eval.temperature: [1, 0.9, 1.1, 1.25]   # At the laptop scale, these bracket real text's entropy.
  eval.metrics: [mmd, mauve]
