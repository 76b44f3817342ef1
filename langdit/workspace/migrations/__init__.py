"""All that knows of older formats."""
