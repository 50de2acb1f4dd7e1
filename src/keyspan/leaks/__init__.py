"""Finding outputs that depend on inputs which a mask hides, in any model.

`check` has the public functions. They work out which inputs each output may read (`allowed`), and
group the hidden cells into a few passes (`cover`). `search` runs the passes and traces any leak
to its key. It asks `probe`, which changes inputs and measures the outputs. Every call of the model
runs in a `sandbox`. A float64 `replay` confirms a suspected leak, and `report` presents the result.
"""

from keyspan.leaks.check import assert_no_leaks, check_leaks
from keyspan.leaks.report import Crossing, Leak, LeakReport

__all__ = ["Crossing", "Leak", "LeakReport", "assert_no_leaks", "check_leaks"]
