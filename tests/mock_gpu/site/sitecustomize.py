"""Python imports this as it starts, so each process on the mock gets it, a spawned rank too."""

from mock_gpu import substitutes

substitutes.install()
