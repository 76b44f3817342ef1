"""The kinds of part, the built-in parts and metrics, and the loading of plugins. It imports no torch."""
