# Question: does a SwiGLU feed-forward layer add anything on top of R7? The worked example of a rung from a plugin.
name: swiglu
description: Does a SwiGLU feed-forward layer add anything on top of R7?
ladder: ladder.yaml
plugins: [swiglu.py]
rungs:
  R8: {model.ff: swiglu}
