"""Turns the user's decisions into constraints."""
