"""Keeps the copies of a parameter that several stages use equal, by giving them one summed gradient."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from attnres_fx.pipeline.module import StageModule

Tie = Mapping[int, str]  # for each stage with a copy, in order, the copy's name there


def local(tensor: Tensor) -> Tensor:
    """This rank's shard. Stages sharded over meshes of one size have shards that line up."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Ties:
    """The first stage of a tie owns it. Ranks talk in pairs, so no process group has to be made."""

    def __init__(
        self,
        ties: Iterable[Tie],
        trainable: Collection[str],
        ranks: Sequence[int],
        modules: Mapping[int, StageModule],
        group: dist.ProcessGroup | None,
    ) -> None:
        self._ties = [tie for tie in ties if not modules.keys().isdisjoint(tie)]
        self._trainable, self._ranks, self._modules, self._group = trainable, ranks, modules, group

    @torch.no_grad()
    def share_values(self) -> None:
        """Once, since ranks may have built the model from different seeds."""
        for tie in self._ties:
            self._spread(tie, local(self._copies(tie)[0]))

    @torch.no_grad()
    def begin_step(self, has_backward: bool) -> None:
        for tie in self._ties:
            first, *others = copies = self._copies(tie)
            for other in others:  # an optimizer over `model.parameters()` steps only the first
                local(other).copy_(local(first))
            # The sum must count the gradient of earlier steps once, so only the owner keeps it.
            for copy in (others if self._owns(tie) else copies) if has_backward else ():
                copy.grad = None

    @torch.no_grad()
    def sum_gradients(self) -> None:
        for tie in filter(self._is_trainable, self._ties):
            copies = self._copies(tie)
            total = torch.zeros_like(local(copies[0]), memory_format=torch.contiguous_format)
            for copy in copies:
                if copy.grad is not None:
                    total += local(copy.grad)
            for peer in self._peers(tie):
                if self._owns(tie):
                    total += self._transfer(dist.irecv, torch.empty_like(total), peer)
                else:
                    self._transfer(dist.isend, total, peer)
            self._spread(tie, total)
            for copy in copies:
                if copy.requires_grad:
                    copy.grad = torch.empty_like(copy) if copy.grad is None else copy.grad
                    local(copy.grad).copy_(total)

    def _copies(self, tie: Tie) -> list[Tensor]:
        here = (stage for stage in tie if stage in self._modules)
        return [self._modules[stage].weight_named(tie[stage]) for stage in here]

    def _is_trainable(self, tie: Tie) -> bool:
        return tie[min(tie)] in self._trainable

    def _owns(self, tie: Tie) -> bool:
        return min(tie) in self._modules

    def _peers(self, tie: Tie) -> list[int]:
        """The other ranks for the owner, and the owner for the others."""
        owner, *others = dict.fromkeys(self._ranks[stage] for stage in tie)
        return others if self._owns(tie) else [owner]

    def _spread(self, tie: Tie, tensor: Tensor) -> None:
        for peer in self._peers(tie):
            if self._owns(tie):
                self._transfer(dist.isend, tensor.contiguous(), peer)
            else:
                tensor.copy_(self._transfer(dist.irecv, tensor.contiguous(), peer))

    def _transfer(self, op: Callable, tensor: Tensor, peer: int) -> Tensor:
        for work in dist.batch_isend_irecv([dist.P2POp(op, tensor, group=self._group, group_peer=peer)]):
            work.wait()
        return tensor
