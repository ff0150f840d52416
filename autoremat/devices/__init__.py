"""Answers for the hardware: bytes, times and generators."""
