"""Pipeline parallelism with cross-stage caching, on `torch.distributed.pipelining`."""

from attnres_fx.pipeline.plan import Plan, partition

__all__ = ["Plan", "partition"]
