"""Where installations of release 0.1 look for the `torch.compile` back end."""

from ..interop.torch import backend

__all__ = ["backend"]
