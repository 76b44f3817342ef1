"""Probes, which measure a stored checkpoint on held-out rows and give named curves. Start at `prober`."""
