"""From documents to memory-mapped token files, and from those to batches."""
