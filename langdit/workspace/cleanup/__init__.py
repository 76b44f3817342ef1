"""Freeing disk: what the studies need, and what `rm`, `prune` and `--retrain` may therefore take away."""
