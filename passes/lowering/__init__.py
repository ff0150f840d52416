"""Makes the planner's problem from a joint graph."""
