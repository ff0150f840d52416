"""Makes a plan for a capture."""

from autoremat import _released

__getattr__ = _released.forwarding(__name__)
