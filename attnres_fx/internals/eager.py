"""Private names of eager torch and of Dynamo that following a live model needs."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._C._dynamo import eval_frame

from attnres_fx.errors import StreamError

Function = TypeVar("Function", bound=Callable[..., Any])

_CHAIN_RUNNERS = ("live.plant", "live.checkpointing")
_GRAPH_RUNNERS = ("torch.fx.interpreter", "torch._inductor.", "torch._functorch._aot_autograd.")

# The stack of function modes.
count_modes = torch._C._len_torch_function_stack
mode_at = torch._C._get_function_stack_at
pop_mode = torch._C._pop_torch_function_stack
push_mode = torch._C._push_on_torch_function_stack


def is_watched(operands: tuple[Any, ...]) -> bool:
    """Whether a tracer, a profiler or a tensor subclass would notice an op on these."""
    return (
        torch.compiler.is_compiling()
        or torch._C._has_torch_function(operands)
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    )


def has_dispatch_modes() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def in_autograd_function() -> bool:
    """Only an autograd.Function's forward turns off forward-mode gradients outside inference mode."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def holds_own_values(tensor: Tensor) -> bool:
    """False of subclasses, of fake tensors, and of the wrappers that batching and tracing use."""
    plain = type(tensor) is Tensor or type(tensor) is torch.nn.Parameter
    return plain and torch._C._has_storage(tensor) and not torch._is_functional_tensor(tensor)


def wraps_tensors(tensor: Tensor) -> bool:
    """Whether this is a subclass, such as a quantised weight, whose values are in other tensors."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_forced_eager() -> bool:
    return torch._dynamo.eval_frame._stance.stance == "force_eager"


def require_equal(tensor: Tensor, expected: Tensor, message: str) -> None:
    """Raise unless `tensor` is `expected` after a cast or reshape. In a graph, this becomes an assertion."""
    traced = torch.compiler.is_compiling()
    if not traced and (tensor.is_meta or (type(tensor) is Tensor and tensor.is_set_to(expected))):
        return
    expected = expected.detach().to(tensor).reshape(tensor.shape)
    equal = ((tensor == expected) | (expected != expected)).all()
    if traced:
        torch._assert_async(equal, message)
    elif not equal:
        raise StreamError(message)


def in_compiled_graph() -> bool:
    """Whether a graph made the current call. A mode has seen such ops once already, in tracing."""
    if torch.compiler.is_dynamo_compiling():
        return False
    frame: FrameType | None = sys._getframe(1)
    while frame and not (module := frame.f_globals.get("__name__", "")).endswith(_CHAIN_RUNNERS):
        if module.startswith(_GRAPH_RUNNERS) or frame.f_code.co_filename.startswith("<eval_with_key>"):
            return True
        frame = frame.f_back
    return False


def constant_under_dynamo(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compile_alone(function: Callable[..., Any]) -> None:
    """Dynamo still inlines the function, but makes no graph of it when uncompiled code calls it."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def prepare_dynamo(layers: int) -> None:
    """Let depth sources leave a checkpointed region, and each layer have graphs of its own."""
    from torch._dynamo import config

    config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    config.recompile_limit = max(config.recompile_limit, 8 * layers)
    config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, 8 * layers)


def intercept_checkpoints(reentrant: Callable[..., Any], recomputation: Callable[[Any], Any]) -> None:
    """Route both kinds of torch.utils.checkpoint, however the caller imported it.

    `reentrant(run, function, args)` gives the result, where `run(function, args)` is torch's own checkpoint.
    `recomputation(function)` gives what a non-reentrant checkpoint calls during backward.
    """
    function_class, frame_class = (
        torch.utils.checkpoint.CheckpointFunction,
        torch.utils.checkpoint._CheckpointFrame,
    )
    apply, init = function_class.apply, frame_class.__init__

    def routed_apply(function: Any, preserve_rng: bool, *args: Any) -> Any:
        return reentrant(lambda function, args: apply(function, preserve_rng, *args), function, args)

    def routed_init(frame: Any, function: Any, *args: Any, **kwargs: Any) -> None:
        init(frame, recomputation(function), *args, **kwargs)

    function_class.apply = staticmethod(routed_apply)  # type: ignore[method-assign, assignment]
    frame_class.__init__ = routed_init  # type: ignore[method-assign, assignment]
