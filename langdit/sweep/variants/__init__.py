"""The variants that a sweep file describes: rungs, controls, grids and matched budgets."""
