"""A model's weights by name: choosing some by pattern, reading stored ones, and freezing them."""
