"""Finds patterns in a joint graph that one of the fused operators computes."""
