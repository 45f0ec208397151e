"""What the scripts of workspaces from branchwise 0.1 import."""

from branchwise.workspace import layout

__all__ = ["layout"]
