"""Plans for a cluster, made in one process."""
