"""FSDP2's gathers and reductions inside a graph."""
