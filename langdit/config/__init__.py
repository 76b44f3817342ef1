"""Settings, the files that they are written in, and the identities that follow from them. It imports no torch."""
