import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread():
    """As when the plans were made. A kernel's workspace can grow with the threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
