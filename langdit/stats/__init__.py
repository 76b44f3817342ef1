"""From results to contrasts to findings. It works with numbers only."""
