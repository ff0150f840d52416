"""Runs a step as Python, dropping saved tensors and recomputing them operator by operator."""
