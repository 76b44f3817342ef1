"""The operations over the whole vocabulary, in a plain version and one that works in blocks."""
