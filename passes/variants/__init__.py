"""Finds the changes that a graph allows, and applies them."""
