"""Traces a request into a joint graph and its guards."""
