"""What brings the data of earlier releases up to date. No other package knows their formats."""
