"""The `nn.Module` of one stage: its share of the weights, under the whole model's names."""

import types
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self, cast

from torch import Tensor, nn

from attnres_fx.errors import PipelineError
from attnres_fx.passes.partition import StageGraph
from attnres_fx.rules.stamp import Stamped, check_stamps


class StageModule(nn.Module):
    """Wrap it, shard it or compile it as a whole. Its children only hold weights and are never called."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        saved: Collection[str],
        aliases: Mapping[str, list[str]],
        model: nn.Module,
    ) -> None:
        super().__init__()
        self.training = model.training
        self._train_model = model.train
        self._aliases = {name: aliases[name] for name in tensors}
        for name, tensor in tensors.items():
            *parents, attribute = name.split(".")
            holder, original = cast(nn.Module, self), model
            for parent in parents:
                original = original.get_submodule(parent)
                if parent not in dict(holder.named_children()):
                    child = Stamped(original.settings) if isinstance(original, Stamped) else nn.Module()
                    holder.add_module(parent, child)
                holder = holder.get_submodule(parent)
            if isinstance(tensor, nn.Parameter):
                holder.register_parameter(attribute, tensor)
            else:
                holder.register_buffer(attribute, tensor, persistent=name in saved)
        self.register_load_state_dict_pre_hook(_before_loading)

    def use_graph(self, graph: StageGraph) -> None:
        if missing := [name for name in graph.state if name not in self._aliases]:
            raise PipelineError(
                f"In this mode the stage needs {missing}, which it did not when the plan was made. "
                "Partition the model in this mode."
            )
        self._stage_graph = graph

    def weight_named(self, name: str) -> Tensor:
        found: Any = self
        for part in name.split("."):
            found = getattr(found, part)
        return found

    def forward(self, *values: Tensor) -> tuple[Tensor, ...]:
        graph = self._stage_graph
        return graph.module(*[self.weight_named(name) for name in graph.state], *values)

    def train(self, mode: bool = True) -> Self:
        """The mode belongs to the model, from which the next step takes its graph."""
        self._train_model(mode)
        return super().train(mode)


def stage_class(index: int) -> Callable[..., StageModule]:
    """Dynamo counts recompiles and learns shapes for each code object, so each stage gets its own."""
    code = StageModule.forward.__code__.replace(co_name=f"stage_{index}")
    return type(StageModule.__name__, (StageModule,), {"forward": types.FunctionType(code, globals())})


def _before_loading(module: StageModule, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    check_stamps(module, state, prefix)
    # A safetensors file holds a tied weight under one name, which may be that of another stage.
    for name, aliases in module._aliases.items():
        for alias in aliases:
            if prefix + alias in state:
                state.setdefault(prefix + name, state[prefix + alias])
