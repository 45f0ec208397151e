"""Workspaces: their settings and layout, what their stages depend on, and making them."""
