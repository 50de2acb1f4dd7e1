"""PyTorch registration: custom operators, their fake tensors, autograd and autocast."""
