"""The back end of `torch.compile(backend="farm")`. PyTorch finds it by an entry point."""
