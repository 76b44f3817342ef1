# Question: what do eight ordinary ideas add to the baseline, one on top of the other?
# First make the codebook, with: python sweeps/examples/codebook.py
name: stack
description: What do eight ordinary ideas add to the baseline, one on top of the other?
scale: laptop
seeds: [42, 43, 44]
plugins: [min_snr.py, logit_normal.py, z_loss.py, label_smoothing.py, decay.py, unet.py, shared_blocks.py]
ladder:
  R1: {}
  min-snr: {loss.weight: min-snr}
  logit-normal: {loss.times: logit-normal}
  z-loss: {loss.terms: [z-loss]}
  smoothing: {loss.terms: [z-loss, label-smoothing]}
  sqrt-decay: {train.decay: sqrt}
  codebook: {train.init_from: {path: codebook.safetensors, only: [embedding]}, train.freeze: [embedding]}
  unet: {model.network: unet}
variants:
  # A model has one arrangement of its blocks, so this one stands beside the last rung.
  shared: {from: codebook, set: {model.network: shared}}
