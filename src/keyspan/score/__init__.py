"""Score functions: FlexAttention's `score_mod`, in one form that every back end can run.

`tracing` calls the user's function on the stand-ins in `values`, which record each of the
`operations` that it uses. `form` turns the record into a graph of simple `steps`, `derivative` adds
the steps of its gradient, and `evaluation` runs steps in plain PyTorch. The `cpu` and `triton` back
ends generate code from the same steps.
"""
