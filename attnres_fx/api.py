"""The calls that users make."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import nn
from torch.fx import GraphModule

from attnres_fx.errors import OptionError
from attnres_fx.graphs import plan_graph, rewrite_graph
from attnres_fx.integrations.attach import attach
from attnres_fx.live.install import analyse, install, undone_on_error
from attnres_fx.options import DEFAULT_BLOCKS, Options
from attnres_fx.passes.plan import first_refusal
from attnres_fx.report import Report, build_report
from attnres_fx.rules import Rule
from attnres_fx.trace.inputs import ExampleInputs

Model = TypeVar("Model", bound=nn.Module)

_COMPILE_OPTIONS = ("mode", "dynamic", "fullgraph", "options")


def apply(
    model: Model,
    example_inputs: ExampleInputs = None,
    *,
    blocks: int | None = DEFAULT_BLOCKS,
    block_size: int | None = None,
    mix: str = "sum",
    eps: float = 1e-6,
    post_norm: bool = False,
    chains: Sequence[int | str] | int | str | None = None,
    rule: str | type[Rule] = "attnres",
) -> Model:
    """Give the model Attention Residuals, in place, and return it. A refusal leaves it as it was.

    Args:
        example_inputs: a tensor, a tuple of arguments or a dict of keywords to run the model on once.
            Hugging Face and timm models need none.
        blocks: how many blocks the writes of a chain are split into.
        block_size: the writes in a block, in place of `blocks`. 1 is Full AttnRes.
        mix: "sum" scales each read by its number of sources, so the model starts as the same function.
            "mean" is the paper's form.
        eps: of the RMS norm that sources are scored by.
        post_norm: also rewrite chains with a norm on the stream, which must then be trained from scratch.
        chains: the numbers or module paths, as `explain` shows them, of the chains to rewrite. Default: all.
        rule: another residual design, by name or as a subclass of `Rule`.
    """
    options = Options(blocks, block_size, mix, eps, post_norm, chains, rule)
    if isinstance(model, GraphModule):
        return rewrite(model, example_inputs, **vars(options))  # type: ignore[return-value]
    analysis = analyse(model, example_inputs, options)
    if refusal := first_refusal(analysis.plans, type(model).__name__):
        raise refusal
    with undone_on_error(model):
        install(model, analysis, options)
        attach(model, options)
    return model


def rewrite(graph_module: GraphModule, example_inputs: ExampleInputs = None, **options: Any) -> GraphModule:
    """The FX pass alone, in place, on a graph from torch.export, Dynamo or symbolic_trace.

    Takes the options of `apply`. `example_inputs` supply the shapes that symbolic_trace does not record.
    """
    chosen = Options.of(**options)
    rewrite_graph(graph_module, example_inputs, chosen)
    attach(graph_module, chosen)
    return graph_module


def explain(model: nn.Module, example_inputs: ExampleInputs = None, **options: Any) -> Report:
    """What `apply` would do with these options, or why it would refuse. Changes nothing."""
    chosen = Options.of(**options)
    if isinstance(model, GraphModule):
        _, plans = plan_graph(model, example_inputs, chosen)
    else:
        plans = analyse(model, example_inputs, chosen).plans
    return build_report(type(model).__name__, plans, chosen)


def compile(model: Any = None, example_inputs: ExampleInputs = None, **options: Any) -> Any:
    """`apply`, then compile in place with the fused backend. As a class decorator, does so to each instance.

    Takes the options of `apply`, and torch.compile's `mode`, `dynamic`, `fullgraph` and `options`.
    """
    for_torch = {name: options[name] for name in _COMPILE_OPTIONS if name in options}
    for_apply = {name: value for name, value in options.items() if name not in for_torch}
    Options.of(**for_apply)
    if model is None:
        return functools.partial(compile, example_inputs=example_inputs, **options)
    if isinstance(model, type) and issubclass(model, nn.Module):
        return _after_init(model, functools.partial(compile, example_inputs=example_inputs, **options))
    if for_torch.get("mode") is not None and for_torch.get("options") is not None:
        raise OptionError("torch.compile takes mode or options, not both. Pass only one of them.")
    apply(model, example_inputs, **for_apply)
    model.compile(backend="attnres", **for_torch)
    return model


def _after_init(cls: type[Model], finish: Callable[[Model], object]) -> type[Model]:
    """Run `finish` once on each new instance of the class or of a subclass, when it is fully built."""

    def wrap_init(target: Any) -> None:
        original = target.__init__

        @functools.wraps(original)
        def init(self: Model, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            if type(self).__init__ is init:
                finish(self)

        target.__init__ = init

    def init_subclass(subclass: Any, **kwargs: Any) -> None:
        inherited.__get__(None, subclass)(**kwargs)
        if "__init__" in vars(subclass):
            wrap_init(subclass)

    inherited = inspect.getattr_static(cls, "__init_subclass__")
    cls.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment, method-assign]
    wrap_init(cls)
    return cls
