# Question: do normalisation, conditioning width, detachment and calibration act alone, or only together?
name: crossing
description: Do normalisation, conditioning width, detachment and calibration act alone, or only together?
ladder: ladder.yaml
full: R7
crossing: {norm: [R2, R3], width: [R4], detach: [R5], calibration: [R6]}
