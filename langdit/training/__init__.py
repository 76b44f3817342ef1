"""The training step and loop. They know no formulation by name, and nothing of Ray."""
