"""Holds the `torch.compile` back end to eager PyTorch: `make torch-ops`, `make torch-programs`."""
