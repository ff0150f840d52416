"""Values that every layer shares. Imports no torch."""
