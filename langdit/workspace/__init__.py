"""Where results live: run folders, journals, sweep records and locks, on a disk or on S3."""
