"""Checks every `JointGraph` as it is made, whichever pass makes it."""

import contextlib
import functools

from autoremat.ir.check import check
from autoremat.ir.graph import JointGraph

_faults = []


def install():
    make = JointGraph.__init__

    @functools.wraps(make)
    def make_and_check(self, *args, **kwargs):
        make(self, *args, **kwargs)
        try:
            check(self)
        except Exception as error:
            _faults.append(repr(error))
            raise

    JointGraph.__init__ = make_and_check


@contextlib.contextmanager
def no_fault_unseen():
    """The product may catch the checker's error and take another way, as after a failed trace."""
    try:
        yield
    finally:
        faults, _faults[:] = _faults[:], []
    assert not faults, f"a pass made a broken graph: {faults[0]}"
