"""Trees of files that are written atomically, on a disk or on S3."""
