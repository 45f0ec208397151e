"""Training, comparing and exporting from Python, without a workspace."""
