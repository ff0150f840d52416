"""The entry points, which check the user's arguments."""
