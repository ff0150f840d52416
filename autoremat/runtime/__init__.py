"""Runs a program as part of autograd."""
