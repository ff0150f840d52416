"""Makes a plan for a capture."""
