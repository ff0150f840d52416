"""From a costed graph to a schedule. Imports no torch."""
