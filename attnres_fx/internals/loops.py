"""Compile a function of tensors with Inductor alone, from inside a running op."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils._pytree import tree_map_only as tree_map_only

_compiled: dict[Any, Callable[..., Any]] = {}


def run_compiled(function: Callable[..., Any], arguments: Any, settings: Mapping[str, Any]) -> Any:
    """`arguments` nests tensors and None. All but vectors share a first dimension, of any length."""
    leaves, tree = tree_flatten(arguments)
    kinds = [
        leaf if leaf is None else (leaf.dtype, leaf.dim() > 1, leaf.shape[leaf.dim() > 1 :])
        for leaf in leaves
    ]
    threads = torch.get_num_threads()
    key = (function, tree, threads, *settings.items(), *kinds)
    if key not in _compiled:
        with ThreadPoolExecutor(1) as fresh:  # free of the caller's modes, autocast and dispatch keys
            _compiled[key] = fresh.submit(_compile, function, tree, kinds, settings, threads).result()
    return _compiled[key](*[leaf.contiguous() for leaf in leaves if leaf is not None])


def _compile(function: Any, tree: Any, kinds: list[Any], settings: Any, threads: int) -> Callable[..., Any]:
    from torch._dynamo.source import ConstantSource
    from torch._inductor.compile_fx import compile_fx
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    result_trees = []

    def flat(*tensors: torch.Tensor) -> list[Any]:
        given = iter(tensors)
        arguments = tree_unflatten([kind and next(given) for kind in kinds], tree)
        results, result_tree = tree_flatten(function(*arguments, **settings))
        result_trees.append(result_tree)
        return results

    shapes, typical = ShapeEnv(), 251
    symbol = shapes.create_symbol(typical, ConstantSource("length"), DimDynamic.DYNAMIC)
    length: Any = shapes.create_symintnode(symbol, hint=typical)
    with FakeTensorMode(shape_env=shapes):
        inputs = [
            torch.empty(*[length] * varies, *shape, dtype=dtype)
            for dtype, varies, shape in filter(None, kinds)
        ]
    # Without the second setting, Inductor would not round a half-precision sum before it is scored.
    config = {"cpp.threads": threads, "emulate_precision_casts": True}
    with torch._inductor.config.patch(config):
        compiled: Any = compile_fx(make_fx(flat, tracing_mode="symbolic")(*inputs), inputs)
    return lambda *tensors: tree_unflatten(compiled(*tensors), result_trees[0])
