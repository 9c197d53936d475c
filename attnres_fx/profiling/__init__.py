"""What the compiler did to a model, and what that costs."""

from attnres_fx.profiling.run import profile

__all__ = ["profile"]
