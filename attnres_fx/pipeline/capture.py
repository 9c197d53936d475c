"""Exports a model as a function of its inputs and weights, and refuses what export would lose."""

import contextlib
import random
from collections.abc import Callable, Collection
from dataclasses import dataclass
from unittest import mock

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from attnres_fx.errors import AttnResError, NotAppliedError, PipelineError
from attnres_fx.internals.export import (
    METADATA_OPS,
    FakeTensorMode,
    checkpoints_as_labels,
    custom_functions,
    tree_leaves,
)
from attnres_fx.ops import READ
from attnres_fx.passes.graph import argument, op_name
from attnres_fx.passes.liveness import Liveness, calls_within, storage_of
from attnres_fx.passes.partition import REGION
from attnres_fx.pipeline.inputs import Microbatch
from attnres_fx.pipeline.weights import Slot, slots_of


@dataclass(frozen=True)
class Capture:
    liveness: Liveness
    state: dict[Node, str]  # the placeholders of parameters and buffers

    def first_use(self, module_name: str) -> int | None:
        """The first segment that needs a weight of the named module."""
        inside = (node for node, name in self.state.items() if name.startswith(f"{module_name}."))
        return min((segment for node in inside for segment in self.liveness.uses[node]), default=None)

    def initial_values(self) -> dict[str, float]:
        """Zero for the weights that reads use as queries, one for their gains."""
        names = {storage_of(node): name for node, name in self.state.items()}
        return {
            names[storage]: value
            for read in self.liveness.module.graph.find_nodes(op="call_function", target=READ)
            for position, role, value in ((1, "query", 0.0), (2, "gain", 1.0))
            if (storage := storage_of(argument(read, position, role))) in names
        }


class _Function(nn.Module):
    def __init__(self, function: Callable[..., list[Tensor]]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.function(*tensors))


def capture(
    model: nn.Module,
    microbatch: Microbatch,
    trainable: Collection[str],
    device: torch.device,
    dtype: torch.dtype | None,
) -> Capture:
    """Runs on fake tensors, as if the model were on `device` and its parameters in `dtype`.

    Each name of a tied weight gets a placeholder of its own, so a stage knows which name it uses.
    """
    slots: dict[Slot, str] = {}
    for name, slot in slots_of(model).items():
        slots.setdefault(slot, name)
    count = len(microbatch.tensors)

    def fake(like: Tensor, requires_grad: bool, cast: bool) -> Tensor:
        wanted = dtype if dtype and cast and like.is_floating_point() else like.dtype
        return torch.empty_strided(
            like.shape, like.stride(), dtype=wanted, device=device, requires_grad=requires_grad
        )

    def run(*tensors: Tensor) -> list[Tensor]:
        given = dict(zip((slot.path for slot in slots), tensors[count:], strict=True))
        state, random_state = dict(given), random.getstate()
        args, kwargs = microbatch.arguments(tensors[:count])
        result = torch.func.functional_call(model, state, args, kwargs, tie_weights=False)
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if replaced := [name for name in given if state[name] is not given[name]]:
            raise PipelineError(f"`forward` assigns to {replaced}, which a stage would lose. Use `copy_`.")
        if functions := custom_functions(outputs):
            raise PipelineError(
                f"A stage would lose the backward of the autograd.Function {', '.join(sorted(functions))}. "
                "Write it with `torch.library.custom_op`, or with plain ops."
            )
        if random.getstate() != random_state:
            raise PipelineError(
                "`forward` draws from `random`, and a stage would repeat one draw. Use torch's."
            )
        if not outputs:
            raise PipelineError("The model returns no tensor. Return a tensor, a tuple or a dict of them.")
        return outputs

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if torch.get_default_device().type == "meta":
            stack.enter_context(torch.device("cpu"))
        with FakeTensorMode(allow_non_fake_inputs=True):
            inputs = [fake(tensor, tensor.requires_grad, True) for tensor in microbatch.tensors.values()]
            weights = [
                fake(slot.tensor, name in trainable, slot.is_parameter) for slot, name in slots.items()
            ]
        stack.enter_context(mock.patch.object(Tensor, "register_hook", _refuse_hook))
        stack.enter_context(checkpoints_as_labels(REGION))
        module = _simplify(_export(_Function(run), (*inputs, *weights)))

    placeholders = module.graph.find_nodes(op="placeholder")
    nodes = dict(zip(placeholders[count:], slots, strict=True))
    liveness = Liveness(module, placeholders[:count], [node for node in nodes if nodes[node].is_parameter])
    _check_reads(liveness)
    return Capture(liveness, {node: slots[slot] for node, slot in nodes.items()})


def _refuse_hook(tensor: Tensor, hook: Callable) -> None:
    raise PipelineError("`forward` puts a gradient hook on a tensor, which a stage would lose. Remove it.")


def _export(function: _Function, tensors: tuple[Tensor, ...]) -> ExportedProgram:
    try:
        return torch.export.export(function, tensors, strict=False)
    except AttnResError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise PipelineError(
            f"The model cannot be exported as one graph ({cause}). Check that it runs on example_inputs, "
            "and that no Python branch or loop depends on a tensor's values."
        ) from error


def _simplify(program: ExportedProgram) -> GraphModule:
    """Turns constants back into attributes, and drops the casts, dropouts and checks that do nothing."""
    module, graph = program.graph_module, program.graph
    constants = program.graph_signature.inputs_to_lifted_tensor_constants
    first_call = graph.find_nodes(op="placeholder")[-1].next
    for node in list(graph.nodes):
        if node.name in constants:
            constant = program.constants[constants[node.name]]
            assert isinstance(constant, Tensor)
            if constant.is_meta or constant.requires_grad:
                raise PipelineError(
                    f"The model uses a tensor of shape {list(constant.shape)} that is trainable or on the "
                    "meta device, and is not registered. Make it a parameter or a buffer."
                )
            module.register_buffer(node.name, constant)
            with graph.inserting_before(first_call):
                attribute = graph.get_attr(node.name)
            node.replace_all_uses_with(attribute, propagate_meta=True)
            graph.erase_node(node)
        elif op_name(node) in ("to", "dropout") and storage_of(node) is storage_of(node.args[0]):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    for body in module.modules():  # a `no_grad` or autocast block is a graph of its own
        if isinstance(body, GraphModule):
            for node in list(body.graph.nodes):
                if op_name(node) in METADATA_OPS and not node.users:
                    body.graph.erase_node(node)
            body.recompile()
    return module


def _check_reads(liveness: Liveness) -> None:
    if any(
        call is not node and call.target is READ for node in liveness.nodes for call in calls_within(node)
    ):
        raise PipelineError(
            "`forward` runs layers inside a `no_grad` or autocast block, which cannot be cut. "
            "Freeze with `requires_grad_(False)`, and put autocast around `schedule.step`."
        )
    if not liveness.reads:
        raise NotAppliedError("The model has no reads to cut at. Call `attnres_fx.apply(model)` first.")
