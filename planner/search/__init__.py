"""The search for a schedule: a greedy, integer programs and local moves."""
