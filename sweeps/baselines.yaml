# Question: how do the diffusion models stand against an autoregressive and a masked one, and do the paper's two
# backbone changes (R2 and R3) help those too? Each formulation samples at its own budget.
name: baselines
description: How do the diffusion models stand against an autoregressive and a masked one, and do R2 and R3 help those too?
ladder: ladder.yaml
variants:
  P7: {from: R4, compare: false, set: {formulation.name: plaid, self_cond.gate: confidence}, versus: [R7]}
  autoregressive: {from: R1, set: {formulation.name: autoregressive}, versus: [R7]}
  masked: {from: R1, set: {formulation.name: masked}, versus: [R7]}
  autoregressive-R3: {from: R3, compare: false, set: {formulation.name: autoregressive}, versus: [autoregressive]}
  masked-R3: {from: R3, compare: false, set: {formulation.name: masked}, versus: [masked]}
