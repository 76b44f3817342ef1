"""Formulations whose state is token embeddings under Gaussian noise."""
