"""The parts of gpu_check.py. They share the tests' meters and small models."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))
