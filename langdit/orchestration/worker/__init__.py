"""What runs in a worker's process: one attempt at a run, and how its errors and output are handled."""
