"""The files of a local corpus: which they are, and how their bytes become text."""
