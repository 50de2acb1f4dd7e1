"""Score functions for the CPU kernels.

Each function is compiled to a small C function, a *pass*, that changes one block of scores. The
kernels call it through a pointer, so they never compile again.

| file | holds |
| --- | --- |
| `calls` | compile the passes for a call, and lay out its values and the gradients' sums |
| `passes` | the loops over a block, forward and backward |
| `levels` | which steps can be taken out of the loop over cells |
| `operations` | one step, on one vector of cells |
| `functions` | exp, log, sin and the like, as simpler steps |
"""
