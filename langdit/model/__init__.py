"""The network and its parts, keyed randomness, and the operations over the vocabulary."""
