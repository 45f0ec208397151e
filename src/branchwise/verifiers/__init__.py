"""Models that score partial solutions."""
