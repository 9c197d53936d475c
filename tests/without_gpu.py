"""Checks of GPU code on a CPU: interpret it, build it for an H100, and run Inductor's CUDA output."""

import contextlib
import functools
import re
import subprocess
import tempfile
import types
import warnings
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import compile_fx, config
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_aggregate
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, mangle_type

from attnres_fx.codegen.kernels import PLANS, run_plan
from attnres_fx.codegen.launch import TritonRunner
from attnres_fx.codegen.lowering import register_lowerings
from attnres_fx.internals.inductor import load_module

H100 = GPUTarget("cuda", 90, 32)
CUDA = torch.device("cuda", 0)


def _widen(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _few_programs():
    """The interpreter is slow, and a persistent program should meet several tokens."""
    return mock.patch("attnres_fx.codegen.launch.H100_PROCESSORS", 1)


@contextlib.contextmanager
def _triton_on_cpu():
    with (
        torch.library._scoped_library("attnres", "IMPL") as library,
        warnings.catch_warnings(action="ignore"),
    ):
        for op, plan in PLANS.items():
            library.impl(op, functools.partial(run_plan, TritonRunner, plan), "BackendSelect")
        yield


@contextlib.contextmanager
def interpreted():
    """Triton's interpreter runs every kernel. It gets a GPU's bf16 rounding and dot, which it lacks."""
    builder = interpreter.InterpreterBuilder
    cast, dot, patch = builder.cast_impl, builder.create_dot, interpreter._patch_lang_tensor

    def cast_to_nearest(self, value, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast(self, _widen(value), dtype)
        rounded = torch.tensor(value.data).bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(rounded.numpy(), tl.bfloat16)

    def patch_tensor(tensor, scope):  # Triton 3.6 calls int() on an array, which NumPy 2.4 refuses
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def run(self, *args, num_warps=None, num_stages=None, **kwargs):
        return interpreter.InterpretedFunction(self.fn).run(*args, **kwargs)

    def call(self, *args, **kwargs):
        return interpreter.InterpretedFunction(self.fn)(*args, **kwargs)

    # The interpreter patches these and does not always put them back.
    before = {owner: dict(vars(owner)) for owner in (tl, tl.core, tl.math, tl.tensor)}
    with (
        _triton_on_cpu(),
        _few_programs(),
        mock.patch.multiple(JITFunction, run=run, __call__=call),
        mock.patch.object(interpreter, "_patch_lang_tensor", patch_tensor),
        mock.patch.object(builder, "cast_impl", cast_to_nearest),
        mock.patch.object(builder, "create_dot", lambda s, a, b, *rest: dot(s, _widen(a), _widen(b), *rest)),
    ):
        try:
            yield
        finally:
            for owner, saved in before.items():
                for name, value in list(vars(owner).items()):
                    if name not in saved:
                        delattr(owner, name)
                    elif value is not saved[name]:
                        setattr(owner, name, saved[name])


@dataclass
class Build:
    registers: int
    spilled: int
    shared: int
    ptx: str
    cubin: bytes

    @property
    def assembly(self):
        return _inspect(self.cubin, triton.knobs.nvidia.nvdisasm)


def build(launch):
    """Compile a launch for sm_90 with the signature and alignment hints that Inductor gives it."""
    values = list(launch.arguments.values())
    kinds = ["fp64" if isinstance(value, float) else mangle_type(value) for value in values]
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(kinds) if kind[0] == "*"}
    source = triton.compiler.ASTSource(
        launch.kernel, dict(zip(launch.arguments, kinds, strict=True)), {}, aligned
    )
    kernel = triton.compile(source, H100, dict(num_warps=launch.warps, num_stages=launch.stages))
    usage = _inspect(kernel.asm["cubin"], triton.knobs.nvidia.cuobjdump, "--dump-resource-usage")
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Build(registers, stack, kernel.metadata.shared, kernel.asm["ptx"], kernel.asm["cubin"])


def _inspect(cubin, tool, *flags):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([tool.path, *flags, file.name], text=True)


@contextlib.contextmanager
def _pretend_h100():
    properties = types.SimpleNamespace(
        name="H100",
        major=9,
        minor=0,
        multi_processor_count=132,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
        total_memory=80 << 30,
        L2_cache_size=50 << 20,
        gcnArchName="H100",
    )
    device = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, warp_size=32)
    driver = types.SimpleNamespace(
        get_current_target=lambda: H100, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
    with (
        mock.patch.object(type(triton.runtime.driver), "active", driver),
        mock.patch.object(DeviceProperties, "create", lambda _: device),
        mock.patch("torch.cuda.get_device_properties", lambda *_: properties),
        mock.patch("torch.cuda.get_device_capability", lambda *_: (9, 0)),
        mock.patch("torch.cuda.current_device", lambda: 0),
        mock.patch("torch._inductor.scheduler.has_triton", lambda: True),
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu", lambda: None),
        mock.patch("torch.utils._triton.triton_hash_with_backend", lambda: "sm90"),
        config.patch(compile_threads=1),
    ):
        yield


@contextlib.contextmanager
def jit_compiled():
    """Each launch goes through Triton's own launcher, which specialises and builds it, and stops there."""
    built, run = [], JITFunction.run

    def build_only(self, *args, warmup, **kwargs):
        built.append(run(self, *args, warmup=True, **kwargs))

    with _triton_on_cpu(), _pretend_h100(), mock.patch.object(JITFunction, "run", build_only):
        yield built


def _cuda_code(module, is_backward, is_inference):
    """Inductor's output for an ATen graph, had its tensors been on a GPU."""
    values = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    mode = torch._guards.detect_fake_mode(values)
    for node in module.graph.nodes:
        node.args, node.kwargs = map_aggregate(
            (node.args, node.kwargs), lambda value: CUDA if isinstance(value, torch.device) else value
        )
    module.recompile()

    def moved(value):
        if not isinstance(value, torch.Tensor):
            return value
        # The offset tells Inductor whether the input is aligned.
        storage = torch.empty(
            value.untyped_storage().nbytes() // value.itemsize, dtype=value.dtype, device=CUDA
        )
        return storage.as_strided(value.shape, value.stride(), value.storage_offset())

    register_lowerings()
    with _pretend_h100(), _few_programs(), mode, V.set_fake_mode(mode), torch.no_grad(), DebugContext():
        inputs = list(map(moved, values))
        module = make_fx(module)(*inputs)
        compile_fx.view_to_reshape(module)
        with mock.patch("torch._inductor.fx_passes.post_grad.lazy_init"):
            compile_fx._recursive_post_grad_passes(module, is_inference=is_inference)
        graph = GraphLowering(
            module, inputs, mode.shape_env, is_backward=is_backward, is_inference=is_inference
        )
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
            graph.run(*inputs)
            assert not graph.mutated_inputs  # as it would be, had Inductor failed to analyse a kernel
            return graph.codegen()[0].value


class _InterpretedKernel:
    """What `async_compile.triton` returns, less the GPU."""

    def __init__(self, name, source, device_str):
        source = re.sub(r"@triton_heuristics.*?(?=@triton.jit)", "", source, flags=re.S)
        source = re.sub(r"libdevice\.isnan\((\w+)\)", r"(\1 != \1)", source)
        source = re.sub(r"libdevice\.isinf\((\w+)\)", r"(tl.abs(\1) == float('inf'))", source)
        self.kernel = getattr(load_module(source.replace("libdevice.", "tl.")), name)
        self.is_ours = name.startswith("attnres")

    def run(self, *args, stream):
        if self.is_ours:
            return self.kernel[args[-3:]](*args[:-3])
        names = self.kernel.arg_names
        sizes = dict(zip(names, args, strict=False))
        blocks = {name: 1024 if name.startswith("R") else 16 for name in names if name.endswith("BLOCK")}
        grid = [triton.cdiv(sizes[f"{axis}numel"], 16) for axis in "xyz" if f"{axis}numel" in sizes]
        return self.kernel[tuple(grid) or (256,)](*args, **blocks)


def _run_on_cpu(code):
    """The wrapper's `call`, allocating on the CPU. Fresh buffers hold NaN, so a missed store shows."""

    def allocate(shape, stride, dtype):
        return torch.empty_strided(shape, stride, dtype=dtype).fill_(
            float("nan") if dtype.is_floating_point else 0
        )

    code = re.sub(r"with torch.cuda._DeviceGuard\(0\):", "if True:", code)
    code = re.sub(r"torch.cuda.set_device\(0\)|get_raw_stream\(0\)", "None", code)
    code = re.sub(
        r"^(empty_strided_cuda =|async_compile\b|del async_compile|from .* get_raw_stream).*$",
        "",
        code,
        flags=re.M,
    )
    scope = dict(
        empty_strided_cuda=allocate,
        async_compile=types.SimpleNamespace(triton=_InterpretedKernel),
        __name__="wrapper",
    )
    with _pretend_h100():
        exec(code, scope)
    return scope["call"]


class CudaOutput:
    """A backend that keeps Inductor's CUDA output for each graph, and runs that code in the interpreter."""

    def __init__(self):
        self.codes = []

    def __call__(self, module, inputs):
        def compiler(is_backward=False, is_inference=False):
            def compile_graph(graph, _):
                self.codes.append(code := _cuda_code(graph, is_backward, is_inference))

                def run(args):
                    call = _run_on_cpu(code)
                    with interpreted():
                        return call(args)

                run._boxed_call = True
                return run

            return compile_graph

        return aot_autograd(
            fw_compiler=compiler(),
            bw_compiler=compiler(is_backward=True),
            inference_compiler=compiler(is_inference=True),
            partition_fn=compile_fx.partition_fn,
            decompositions=select_decomp_table(),
        )(module, inputs)

    def launches(self, index):
        """The names of the kernels that graph `index` launches, in order."""
        return re.findall(r"^ +(\w+?)(?:_\d+)?\.run\(", self.codes[index], flags=re.M)

    def build_ours(self):
        """Compile our kernels as Inductor would on an H100. Gives the PTX of each."""
        pattern = r"async_compile.triton\('(attnres\w+)', '''(.*?)'''"
        with _pretend_h100():
            tuners = [
                getattr(load_module(text), name)
                for name, text in re.findall(pattern, "".join(self.codes), re.S)
            ]
            with mock.patch(
                "torch._inductor.runtime.triton_heuristics.StaticTritonCompileResult.can_statically_launch",
                lambda *_: None,
            ):
                return [
                    tuner._precompile_config(choice).kernel.asm["ptx"]
                    for tuner in tuners
                    for choice in tuner.configs
                ]
