# Does a frozen, pretrained codebook help? First make it, with: python sweeps/examples/codebook.py
ladder:
  learned: {}
  pretrained: {train.init_from: {path: codebook.safetensors, only: [embedding]}}
  frozen: {train.freeze: [embedding]}
