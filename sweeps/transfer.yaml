# Question: do the paper's backbone changes help every formulation? They are R2 and R3, RMSNorm in the blocks and on
# queries and keys: the changes that all six can take. R4 needs a noise level, and R5 to R7 a codebook.
# Each formulation is contrasted only with itself, at the scale's one recipe. Runs are shared with the sweeps ladder,
# plaid and baselines.
name: transfer
description: Do the paper's backbone changes, R2 and R3, help every formulation?
ladder: ladder.yaml
variants:
  langflow-R3: {from: R3, compare: false, set: {formulation.name: langflow}, versus: [R1]}
  plaid: {from: R1, compare: false, set: {formulation.name: plaid}}
  plaid-R3: {from: R3, compare: false, set: {formulation.name: plaid}, versus: [plaid]}
  flm: {from: R1, compare: false, set: {formulation.name: flm}}
  flm-R3: {from: R3, compare: false, set: {formulation.name: flm}, versus: [flm]}
  uniform: {from: R1, compare: false, set: {formulation.name: uniform}}
  uniform-R3: {from: R3, compare: false, set: {formulation.name: uniform}, versus: [uniform]}
  masked: {from: R1, compare: false, set: {formulation.name: masked}}
  masked-R3: {from: R3, compare: false, set: {formulation.name: masked}, versus: [masked]}
  autoregressive: {from: R1, compare: false, set: {formulation.name: autoregressive}}
  autoregressive-R3: {from: R3, compare: false, set: {formulation.name: autoregressive}, versus: [autoregressive]}
