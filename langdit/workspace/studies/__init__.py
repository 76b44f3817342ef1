"""Studies: the one record of each `sweep run`, and how records are compared and merged."""
