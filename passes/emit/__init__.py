"""Writes a schedule out as a program."""
