"""The stage that torch's schedules drive. It keeps a cache where torch's own keeps buffers."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from attnres_fx.errors import PipelineError
from attnres_fx.internals.pipelining import UnbufferedStage
from attnres_fx.passes.partition import StageGraph, Value
from attnres_fx.pipeline.cache import on_the_wire, release
from attnres_fx.pipeline.rank import Rank


class Stage(UnbufferedStage):
    def __init__(self, rank: Rank, index: int) -> None:
        holders = rank.layout.holders
        super().__init__(rank.modules[index], index, len(holders), rank.device, rank.group)
        self.cache = rank.caches[holders[index]]
        self._rank = rank
        self._is_last_reader = holders[index] not in holders[index + 1 :]
        self._backwards = 0
        self._made: dict[int, list[Tensor]] = rank.table()
        self._outgoing: dict[int, list[Tensor]] = rank.table()
        self._returned: dict[int, list[Tensor]] = rank.table()
        self._returning: dict[int, list[Tensor]] = rank.table()
        self._unreached: dict[int, object] = rank.table()

    @property
    def _graph(self) -> StageGraph:
        return self._rank.graphs[self.stage_index]

    def clear_runtime_states(self) -> None:
        """A schedule calls this as each step begins."""
        self.output_chunks.clear()
        self._backwards = 0
        self._rank.enlist(self.stage_index, self.stage_index_to_group_rank, self.has_backward)

    def connect(self) -> None:
        self._rank.connect()

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        values = self._graph.receives
        buffers = self._buffers(values)
        for value, buffer in zip(values, buffers, strict=True):
            self.cache.put(fwd_chunk_id, value, buffer, self.has_backward)
        return self._ops(dist.irecv, map(on_the_wire, buffers, values), forward=True)

    def forward_one_chunk(
        self,
        fwd_chunk_id: int,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None = None,
        save_forward_output: bool = True,
    ) -> Any:
        with self._freeing_on_error(), torch.set_grad_enabled(self.has_backward):
            graph, microbatch = self._graph, fwd_chunk_id
            inputs = self._rank.inputs(args, kwargs or {}) if self.is_first else {}
            taken = [inputs[name] if inputs else self.cache.get(microbatch, name) for name in graph.takes]
            outputs = self.forward_maybe_with_nosync(*taken)
            if self.is_last:
                outputs = self._hand_over(microbatch, outputs, save_forward_output)
            else:
                self._keep(microbatch, [*outputs, *(inputs[value.name] for value in graph.passes_on)])
            if self._is_last_reader and not self.has_backward:
                self.cache.drop(microbatch)
            return outputs

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        tensors = self._outgoing.get(fwd_chunk_id, [])
        if not self.has_backward:
            self._outgoing.pop(fwd_chunk_id, None)
        return self._ops(dist.isend, tensors, forward=True)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        if not self.has_backward:
            return []
        values = _with_gradients(self._graph.sends)
        self._returned[bwd_chunk_id] = self._buffers(values)
        return self._ops(dist.irecv, map(on_the_wire, self._returned[bwd_chunk_id], values), forward=False)

    def backward_one_chunk(
        self, bwd_chunk_id: int, loss: Any = None, full_backward: bool = True, last_backward: bool = False
    ) -> None:
        """Computes the weights' gradients too, even where a zero-bubble schedule would put them off."""
        if not self.has_backward:
            return
        with self._freeing_on_error():
            microbatch = bwd_chunk_id
            outputs, gradients = ([loss], [None]) if self.is_last else self._gradients_of_made(microbatch)
            self._backwards += 1
            if outputs:
                roots = {"stage_output": outputs, "output_grads": gradients, "input_values": []}
                self.backward_maybe_with_nosync("full", roots, last_backward=self._backwards == self.chunks)
            if microbatch in self._unreached:
                raise PipelineError(
                    "The loss does not come from this step's output. If an earlier step failed, the "
                    "schedule still holds its losses: build a new schedule from the same stages."
                )
            taken = ((self.cache.take_gradient(microbatch, value), value) for value in self._graph.receives)
            if returning := [on_the_wire(grad, value) for grad, value in taken if grad is not None]:
                self._returning[microbatch] = returning

    def backward_weight_one_chunk(self, bwd_chunk_id: int, last_backward: bool = False) -> None:
        """`backward_one_chunk` has done the work."""

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return self._ops(dist.isend, self._returning.pop(bwd_chunk_id, []), forward=False)

    # Neighbours on one rank share a cache, so a schedule has nothing to carry between them.
    def set_local_fwd_input(self, prev_stage_outputs: Any, mb_index: int) -> None: ...

    def get_local_bwd_output(self, mb_index: int) -> tuple[()]:
        return ()

    def set_local_bwd_input(self, next_stage_bwd_outputs: Any, mb_index: int) -> None: ...

    def perform_reduce_grad(self, grad_scale_factor: int) -> None:
        super().perform_reduce_grad(1)
        self.scale_grads(grad_scale_factor)

    def scale_grads(self, grad_scale_factor: int) -> None:
        """The last thing that a schedule asks of a stage in a step."""
        if self.has_backward:
            super().scale_grads(grad_scale_factor)
            self._rank.finish(self.stage_index)

    def _keep(self, microbatch: int, made: list[Tensor]) -> None:
        graph = self._graph
        for value, tensor in zip(graph.makes + graph.passes_on, made, strict=True):
            self.cache.put(microbatch, value, tensor, self.has_backward)
        if graph.sends:
            self._outgoing[microbatch] = [
                on_the_wire(self.cache.get(microbatch, v.name), v) for v in graph.sends
            ]
        if self.has_backward:
            self._made[microbatch] = made

    def _hand_over(self, microbatch: int, outputs: Sequence[Tensor], save: bool) -> Tensor | Sequence[Tensor]:
        outputs = tuple(output.view_as(output) for output in outputs)  # one may be a leaf of the cache
        if differentiable := [output for output in outputs if output.requires_grad]:
            self._await_gradient(microbatch, differentiable)
        if save:  # a schedule concatenates these, which it cannot do with scalars
            saved = tuple(torch.atleast_1d(output.detach()) for output in outputs)
            self.output_chunks.append(saved[0] if len(saved) == 1 else saved)
        return outputs[0] if len(outputs) == 1 else outputs

    def _await_gradient(self, microbatch: int, outputs: Sequence[Tensor]) -> None:
        """No stage sees `loss_fn` fail. It shows in outputs that die without a gradient."""
        self._unreached[microbatch] = ticket = object()

        def reached(gradient: Tensor) -> None:
            self._unreached.pop(microbatch, None)

        def dropped() -> None:
            if self._unreached.get(microbatch) is ticket:
                self._rank.free()

        for output in outputs:
            output.register_hook(reached)
        weakref.finalize(reached, dropped)

    def _gradients_of_made(self, microbatch: int) -> tuple[list[Any], list[Any]]:
        graph = self._graph
        returned, sent = self._returned.pop(microbatch, []), self._outgoing.pop(microbatch, [])
        for value, gradient in zip(_with_gradients(graph.sends), returned, strict=True):
            self.cache.add_gradient(microbatch, value, gradient)
        if returned:  # the answer shows that the sends are over, though the schedule holds them to the end
            for tensor in sent:
                release(tensor)
        made = self._made.pop(microbatch)
        gradients = [self.cache.take_gradient(microbatch, value) for value in graph.makes + graph.passes_on]
        wanted = [index for index, tensor in enumerate(made) if tensor.requires_grad]
        return [made[index] for index in wanted], [gradients[index] for index in wanted]

    def _buffers(self, values: Iterable[Value]) -> list[Tensor]:
        return [torch.empty_like(value.like, device=self.device) for value in values]

    def _ops(self, op: Callable, tensors: Iterable[Tensor], *, forward: bool) -> list[dist.P2POp]:
        neighbour = self.stage_index + (1 if forward == (op is dist.isend) else -1)
        group, ranks = self.group_for(forward=forward), self._rank.layout.ranks
        return [dist.P2POp(op, tensor, group=group, group_peer=ranks[neighbour]) for tensor in tensors]

    @contextlib.contextmanager
    def _freeing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._rank.free()
            self.output_chunks.clear()
            raise


def _with_gradients(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value.needs_grad]
