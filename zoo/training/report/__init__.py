"""`report.html`: one self-contained page on how runs trained, and what their experts did. It never imports JAX."""

import sys
from importlib.machinery import PathFinder

# Python's own finder goes ahead of jaxtyping's hook, whose wrappers import JAX and would run on every metrics line.
sys.meta_path.insert(0, PathFinder)
try:
    from zoo.training.report.page import write_report
finally:
    sys.meta_path.remove(PathFinder)

__all__ = ["write_report"]
