"""The entry points, which check the user's arguments."""

from autoremat import _released

__getattr__ = _released.forwarding(__name__)
