"""A CUDA runtime whose kernels do nothing, under PyTorch's real allocator. See README.md."""

import ctypes


def is_active():
    """Whether this process runs on the mock."""
    return hasattr(ctypes.CDLL(None), "mock_launches")
