"""What the commands and `langdit.run` share: opening sweeps and studies, running them, and freeing disk."""
