"""The bridges to other frameworks: PyTorch's graphs and JAX's StableHLO come in here."""
