"""See what the compiler does to a model, what that costs, and what the reads attend to."""

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate

from attnres_fx.api import explain
from attnres_fx.applied import options_of
from attnres_fx.diagnostics.twin import unrewritten
from attnres_fx.errors import AttnResError, OptionError
from attnres_fx.options import Options
from attnres_fx.profiling import models, run, workloads
from attnres_fx.rules import RULES
from attnres_fx.trace.inputs import ExampleInputs, Inputs

_EXTRAS = {"transformers": "hf", "timm": "timm", "matplotlib": "profile", "tensorboard": "profile"}


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        Options(**_options(args))  # before a model is downloaded
        torch.manual_seed(0)
        return args.command(args)
    except Exception as error:
        if args.traceback:
            raise
        print("attnres-fx: error:", *_message(error).split(), file=sys.stderr)
        return 1


def _message(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name in _EXTRAS:
        return f"{error.name} is not installed. In the checkout, run: pip install '.[{_EXTRAS[error.name]}]'"
    if isinstance(error, AttnResError | OSError):
        return str(error)
    cause = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {cause} (--traceback shows where)"


def _explain(args: argparse.Namespace) -> int:
    folder = args.dump and run.writable(args.dump)
    model, given = models.load(args.model, args.device, pretrained=False)
    saved, options = options_of(model), _options(args)
    if saved and not options:
        report = explain(unrewritten(model), given, **vars(saved))
    else:
        report = explain(model, given, **options)
    print(json.dumps(report.to_dict(), indent=1) if args.json else report)
    if report.refusal:
        return 1
    if folder:
        from attnres_fx.profiling.dump import dump

        dump(model, _workload(run.rewritten(model, given, options), given, args, None), folder)
        print(f"Graphs and kernels are in {folder}", file=sys.stderr)
    return 0


def _profile(args: argparse.Namespace) -> int:
    folder = run.prepare(args.out)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler's log lines break up the progress bars
    if args.device == "cuda" and not torch.cuda.is_available():
        raise OptionError("There is no CUDA device. Pass --device cpu.")
    ids = args.text and models.tokenized(args.model, args.text, args.batch, args.tokens)
    model, given = models.load(args.model, args.device, pretrained=not args.random_weights)
    calls = run.most_calls(args.steps)
    _check_length(model, args.tokens, calls if args.mode == "decode" else 0)
    inputs = _workload(model, given, args, ids)
    step = workloads.step_for(args.mode, inputs, calls)
    example = None if given is None else inputs.args or inputs.kwargs
    source = "its own inputs" if given is not None else args.text.name if args.text else "random inputs"
    shape = next(
        value.shape for value in (*inputs.args, *inputs.kwargs.values()) if isinstance(value, Tensor)
    )
    dtype = str(next(model.parameters()).dtype).removeprefix("torch.")
    title = f"{args.model}: {args.mode} in {dtype}, on {source} of shape {list(shape)}"
    print(run.compare(model, step, folder, example, args.steps, title, _options(args)))
    print(f"\nReport: {folder / 'report.html'}\nTraces: tensorboard --logdir {folder}")
    return 0


def _check_length(model: nn.Module, tokens: int, decoded: int) -> None:
    limit = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    if limit and 0 < limit < tokens + decoded:
        raise OptionError(
            f"The model takes {limit} positions and the run needs {tokens + decoded}. Lower --tokens."
        )


def _workload(model: nn.Module, given: ExampleInputs, args: argparse.Namespace, ids: Tensor | None) -> Inputs:
    """Put the model in its mode and on its device, and give the inputs for it there."""
    model.train(args.mode == "train")
    inputs = models.inputs_for(model, given, args.batch, args.tokens, ids)
    model.to(args.device, args.dtype and getattr(torch, args.dtype))
    dtype = next(weight.dtype for weight in model.parameters() if weight.is_floating_point())

    def placed(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(args.device, dtype if value.is_floating_point() else None)

    return Inputs(*map_aggregate((inputs.args, inputs.kwargs), placed))


def _options(args: argparse.Namespace) -> dict[str, Any]:
    """Those of `apply` that were given."""
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(Options)}
    return {name: value for name, value in given.items() if value is not None}


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("attnres-fx", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    add = _command(commands, "explain", _explain, "print the plan, without reading any weights")
    add("--json", action="store_true", help="print the plan as JSON")
    add("--dump", type=Path, metavar="DIR", help="write the graph after each pass, and the Triton source")
    add("--mode", choices=["train", "prefill"], default="train", help="what to dump (default: train)")
    add("--batch", type=count, default=4, help="sequences or images to dump for (default: 4)")
    add("--tokens", type=count, default=512, help="of each sequence; 1 shows decode (default: 512)")
    add("--device", choices=["meta", "cpu"], default="meta", help="cpu suits a model that branches on values")

    add = _command(commands, "profile", _profile, "time the plain, the uncompiled and the fused model")
    add("--out", type=Path, metavar="DIR", required=True, help="where the report and the traces go")
    add("--mode", choices=workloads.MODES, default="train", help="the step to run (default: train)")
    add("--batch", type=count, default=1, help="sequences or images a step (default: 1)")
    add("--tokens", type=count, default=256, help="of each sequence or prompt (default: 256)")
    add("--text", type=Path, metavar="FILE", help="text for the model's tokenizer (default: random tokens)")
    add("--steps", type=count, default=10, help="timed steps of each model (default: 10)")
    add("--random-weights", action="store_true", help="build the model from its config alone")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    add("--device", choices=["cpu", "cuda"], default=default, help=f"(default: {default})")
    return parser


def _command(commands: Any, name: str, command: Any, summary: str) -> Any:
    """Adds the arguments that both commands take, and returns the way to add more."""
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(command=command)
    parser.add_argument("model", help="a Hugging Face name or folder, a timm name, or module:factory")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="(default: the model's)")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    add = parser.add_argument_group("options of attnres_fx.apply").add_argument
    add("--blocks", type=count, help="how many blocks (default: 8)")
    add("--block-size", type=count, help="writes a block; 1 is Full AttnRes")
    add("--mix", choices=["sum", "mean"], help="(default: sum)")
    add("--eps", type=float, help="of the sources' norm (default: 1e-6)")
    add("--post-norm", action="store_true", default=None, help="accept a post-norm model")
    add(
        "--chains",
        nargs="+",
        type=lambda text: int(text) if text.isdigit() else text,
        help="numbers or paths",
    )
    add("--rule", choices=list(RULES), help="(default: attnres)")
    return parser.add_argument
