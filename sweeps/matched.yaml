# Question: do the gains survive when the baseline gets the same parameters, or the same compute?
name: matched
description: Do the gains survive when the baseline gets the same parameters, or the same compute?
ladder: ladder.yaml
variants:
  wide-ff: {from: R3, match: {parameters: R4, by: model.ff_width}, versus: [R4]}
  R1-equal-flops: {from: R1, match: {flops: R7, by: train.steps}, versus: [R7]}
