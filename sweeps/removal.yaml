# Question: is each change still needed once the other five are in place?
name: removal
description: Is each change still needed once the other five are in place?
ladder: ladder.yaml
full: R7
removal: [R2, R3, R4, R5, R6, R7]
