"""The private half of what `torch.distributed.pipelining` schedules ask of a stage."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining._utils import generate_stage_to_rank_mapping as place_stages
from torch.distributed.pipelining.stage import _PipelineStageBase, _RecvInfo

__all__ = ["UnbufferedStage", "compute_dtype", "place_stages"]


class _Sender(_RecvInfo):
    """Schedules read `source` to check that stages talk to their neighbours only."""

    def __init__(self, source: int) -> None:
        self.source = source


class UnbufferedStage(_PipelineStageBase):
    """A stage without torch's shape inference, and without its lasting buffers for every microbatch."""

    def connect(self) -> None:
        """Runs on every stage of every rank before a schedule first sends anything."""

    def group_for(self, *, forward: bool) -> dist.ProcessGroup | None:
        return getattr(self, "_downstream_group" if forward else "_upstream_group", self.group)

    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        self.connect()
        return [op for op in super()._get_init_p2p_neighbors_ops() if op.group_peer != self.group_rank]

    def _prepare_forward_infra(self, num_microbatches: int, *args: Any, **kwargs: Any) -> None:
        self.args_recv_info = {0: () if self.is_first else (_Sender(self.stage_index - 1),)}
        self.act_send_info = {0: [] if self.is_last else [self.stage_index + 1]}
        self.chunks = num_microbatches

    def _prepare_backward_infra(self, num_microbatches: int, *args: Any, **kwargs: Any) -> None:
        self.chunks = num_microbatches

    def _create_grad_recv_info(self, act_send_info: dict) -> tuple[()]:
        return ()


def compute_dtype(module: nn.Module) -> torch.dtype | None:
    """The dtype to which FSDP casts the module's parameters, if it does."""
    sharded = next((child for child in module.modules() if isinstance(child, FSDPModule)), None)
    return None if sharded is None else sharded._get_fsdp_state()._mp_policy.param_dtype
