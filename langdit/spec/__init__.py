"""What to run: settings, parts, sweeps and identities. Nothing here imports torch."""
