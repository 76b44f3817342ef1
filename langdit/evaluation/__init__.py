"""Judging a checkpoint: generation, scoring, diversity and bounds."""
