"""Measures the product against what a researcher would otherwise use. docs/speed.md has the figures."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))  # for their ways to run a spec and to reach a cluster
