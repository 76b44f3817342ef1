"""The folder of each run: its files, how it is found, and how far it has come."""
