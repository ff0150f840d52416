"""Runs a row-wise span a few rows at a time, so that its wide tensors are never whole."""
