"""The Python state that a traced forward reads and changes."""
