"""Finding outputs that depend on inputs which a mask hides, in any model."""

from keyspan.leaks.check import assert_no_leaks, check_leaks
from keyspan.leaks.report import Crossing, Leak, LeakReport

__all__ = ["Crossing", "Leak", "LeakReport", "assert_no_leaks", "check_leaks"]
