"""Finds and runs each step's plan."""
