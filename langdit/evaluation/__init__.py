"""Evaluates checkpoints and texts: sampling, scoring, diversity, distances from real text, and likelihood bounds."""
