"""Try `apply` on a tiny instance of every causal language model in the installed transformers.

python -m bench.survey [--out TABLE.md] [MODEL_TYPE ...]
"""

import argparse
import contextlib
import inspect
import re
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import torch
import transformers
from tabulate import tabulate
from tqdm import tqdm
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import attnres_fx
from tests.zoo import SMALL, VOCAB, ZOO

MOST_PARAMETERS = 150e6
FAULTS = ("wrong result", "crashed")

# Sizes that must agree with SMALL's, in configs that name them.
MATCHING = {
    "rotary_dim": 4,
    "dff": 48,
    "dim": 32,
    "hidden_dim": 48,
    "num_decoder_layers": 3,
    "is_decoder": True,
}
MATCHING |= {
    "mamba_n_heads": 8,
    "mamba_d_head": 8,
    "mamba_num_heads": 8,
    "mamba_head_dim": 8,
    "mamba_d_ssm": 64,
}
MATCHING |= {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 4, "emb_dim": 32, "d_inner": 48}
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
# Some configs fix their pattern of layers, or derive a size from the others, so fewer sizes are tried next.
KEEPING = ((), DEPTHS, ("head_dim",), (*DEPTHS, "head_dim"), ("vocab_size",), (*DEPTHS, "vocab_size"))


def small_config(config_class: type, keep: tuple[str, ...]) -> transformers.PreTrainedConfig:
    declared = {
        *getattr(config_class, "__dataclass_fields__", ()),
        *inspect.signature(config_class).parameters,
    }
    values = {
        name: size for name, size in (SMALL | MATCHING).items() if name in declared and name not in keep
    }
    if getattr(config_class, "is_encoder_decoder", False):
        values.pop("is_decoder", None)
    for name in config_class.sub_configs:
        with contextlib.suppress(Exception):
            values[name] = small_config(type(getattr(config_class(), name)), keep)
    return config_class(**values)


def builders(model_type: str):
    if model_type in ZOO and hasattr(model := ZOO[model_type].build(train=False)[0], "generate"):
        yield lambda: model
    for keep in KEEPING:
        yield lambda keep=keep: from_config(small_config(transformers.CONFIG_MAPPING[model_type], keep))


def from_config(config: transformers.PreTrainedConfig) -> torch.nn.Module:
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError("no tiny size was found")
    return transformers.AutoModelForCausalLM.from_config(config).float().eval()


@torch.no_grad()
def logits(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    torch.manual_seed(0)
    return model(input_ids=ids, use_cache=False).logits.nan_to_num(neginf=0)


def survey(model_type: str) -> tuple[str, str]:
    """The outcome, and its reason."""
    ids = torch.randint(3, VOCAB, (2, 10), generator=torch.Generator().manual_seed(0))
    for build in builders(model_type):
        with contextlib.suppress(Exception):
            before = logits(model := build(), ids)
            break
    else:
        return "could not be built", ""
    try:
        attnres_fx.apply(model, blocks=2)
        same = (logits(model, ids) - before).norm() <= 1e-4 * before.norm()
        for query in attnres_fx.queries(model):
            torch.nn.init.normal_(query)
        moved = not torch.equal(logits(model, ids), before) or not before.any()
    except attnres_fx.AttnResError as error:
        cause = re.search(r"refused, as (.*?)[:,]|(no residual chain|did not run as planned)", str(error))
        return "refused", cause[1] or cause[2] if cause else str(error)
    except Exception as error:
        return "crashed", repr(error)
    return ("rewritten" if same and moved else "wrong result"), ""


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--out", type=Path, help="also write the table here")
    args = parser.parse_args(argv)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    groups = defaultdict(list)
    with warnings.catch_warnings(action="ignore"):
        for model_type in tqdm(args.model_types, unit="model"):
            groups[survey(model_type)].append(model_type)
    rows = [(*key, len(names), ", ".join(names)) for key, names in sorted(groups.items(), reverse=True)]
    counts = sum((Counter({outcome: count}) for outcome, _, count, _ in rows), Counter())
    table = re.sub(r" +\|", " |", tabulate(rows, ["outcome", "reason", "count", "model types"], "github"))
    table = re.sub(r"-{4,}", "---", table)
    print(f"{table}\n\ntransformers {transformers.__version__}: {dict(counts)}")
    if args.out:
        args.out.write_text(f"{table}\n")
    return int(any(counts[fault] for fault in FAULTS))


if __name__ == "__main__":
    raise SystemExit(main())
