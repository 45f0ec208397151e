"""Processes: tuning them, splitting a stage across them, and starting them warm."""
