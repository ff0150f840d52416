"""`python tests/mock_gpu ARGS` is `python ARGS` on the mock GPU."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from mock_gpu import build

if problem := build.unavailable():
    sys.exit(problem)
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], build.environment())
