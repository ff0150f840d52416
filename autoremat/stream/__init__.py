"""Runs the user's Python on pending tensors, and records its torch calls."""
