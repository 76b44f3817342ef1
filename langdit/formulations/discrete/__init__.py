"""Diffusion on token ids, and what it shares with the autoregressive baseline."""
