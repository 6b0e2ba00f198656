"""PyTorch's graphs."""
