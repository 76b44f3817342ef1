"""Where results live: studies, run folders and token files, on a disk or on S3."""
