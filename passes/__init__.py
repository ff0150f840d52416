"""From a model to a costed graph, and from a schedule to a program."""
