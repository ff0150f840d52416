"""Checkpoints that load at any layout."""
