"""What is shown in a terminal or a notebook: progress, plans, findings and tables."""
