"""Runs a model that cannot be captured whole, part by part."""
