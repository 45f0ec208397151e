"""Workspaces: their settings, their layout, and the checks on their data."""
