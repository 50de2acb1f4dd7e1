"""The public operations: they check arguments, choose a back end and register with PyTorch."""
