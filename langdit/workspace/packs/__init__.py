"""Packs: one study as a ZIP file, which is read as a workspace is, and can be merged into one."""
