"""The read parameters under the names that fla and Kimi K3 give them.

They name a read after the sublayer that it feeds, so all but the last sit one place later than here.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from attnres_fx.applied import named_rules
from attnres_fx.errors import CheckpointError, OptionError
from attnres_fx.rules import AttnRes, Site
from attnres_fx.saving.record import host_of, require_none, without_wrappers


@dataclass(frozen=True)
class _Layout:
    attention: str
    output: str
    block_key: str
    writes_per_unit: int  # Kimi counts a block in layers
    eps_key: str


_LAYOUTS = {
    "fla": _Layout("attn_res", "res", "attnres_block_size", 1, "norm_eps"),
    "kimi": _Layout("self_attention_res", "output_attn_res", "attn_res_block_size", 2, "rms_norm_eps"),
}


def export_reads(
    model: nn.Module, layout: str = "fla", *, any_mix: bool = False
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The read parameters under their names in `layout`, and the entries that its config needs."""
    names, reads = _layout(layout), _reads(model, any_mix)
    site = reads[0][1].site
    if site.block_size % names.writes_per_unit:
        raise CheckpointError(
            f"Kimi's blocks are whole layers, and block_size={site.block_size} is odd. Export to fla."
        )
    first = reads[0][1].query.detach()
    # Their first attention has a read too, which sees one source and so does nothing.
    vectors = [
        (torch.zeros_like(first), torch.ones_like(first)),
        *((rule.query, rule.gain) for _, rule in reads),
    ]
    layers = [host for host, _ in reads[::2]]
    tensors = {}
    for name, (query, gain) in zip(_names(names, layers, layers[0].split(".")[:-2]), vectors, strict=True):
        tensors[f"{name}_proj.weight"] = query.detach().clone().unsqueeze(0)
        tensors[f"{name}_norm.weight"] = gain.detach().clone()
    return tensors, {names.block_key: site.block_size // names.writes_per_unit, names.eps_key: site.eps}


def import_reads(
    model: nn.Module, tensors: Mapping[str, Tensor], config: Mapping[str, Any], *, any_mix: bool = False
) -> None:
    """Copy the read parameters out of a fla or Kimi state dict. `config` is its config.json, as a dict."""
    reads = _reads(model, any_mix)
    names = _checked_layout(config.get("text_config") or config, reads[0][1].site)
    pattern = re.compile(
        rf"(?:^|\.)((?:\d+\.(?:{names.attention}|mlp_res)|{names.output})_(?:proj|norm))\.weight$"
    )
    matches = {key: match[1] for key in tensors if (match := pattern.search(key))}
    found = {name: tensors[key] for key, name in matches.items()}
    if len(found) < len(matches):
        raise CheckpointError("The tensors hold the reads of more than one stack. Pass those of one.")
    unused, *wanted = _names(names, [str(number) for number in range(len(reads) // 2)], [])
    targets = {f"{name}_proj": rule.query for name, (_, rule) in zip(wanted, reads, strict=True)}
    targets |= {f"{name}_norm": rule.gain for name, (_, rule) in zip(wanted, reads, strict=True)}
    fix = "Pass a model with their depth and width, and the tensors of every shard."
    require_none(targets.keys() - found.keys(), "The tensors lack", fix)
    require_none(
        found.keys() - {*targets, f"{unused}_proj", f"{unused}_norm"}, "The model has no place for", fix
    )
    misfits = [
        name
        for name, target in targets.items()
        if found[name].shape not in (target.shape, (1, *target.shape))
    ]
    require_none(misfits, "The tensors have other shapes for", fix)
    with torch.no_grad():
        for name, target in targets.items():
            target.copy_(found[name].flatten())


def _layout(name: str) -> _Layout:
    if name not in _LAYOUTS:
        raise OptionError(f"layout={name!r} is unknown. Pass one of {list(_LAYOUTS)}.")
    return _LAYOUTS[name]


def _checked_layout(config: Mapping[str, Any], site: Site) -> _Layout:
    names = next((names for names in _LAYOUTS.values() if config.get(names.block_key)), None)
    if names is None:
        keys = " or ".join(names.block_key for names in _LAYOUTS.values())
        raise CheckpointError(f"The config has no {keys}. Pass the config that came with the tensors.")
    block_size = min(site.writes, config[names.block_key] * names.writes_per_unit)
    eps = config.get(names.eps_key, site.eps)
    if (block_size, eps) != (site.block_size, site.eps):
        raise CheckpointError(
            f"The tensors were trained with block_size={block_size}, eps={eps}, and this model has "
            f"block_size={site.block_size}, eps={site.eps}. Rewrite a fresh model with the former."
        )
    return names


def _names(names: _Layout, layers: list[str], parent: list[str]) -> list[str]:
    """In depth order, starting with the first attention's."""
    inside = [f"{layer}.{name}" for layer in layers for name in (names.attention, "mlp_res")]
    return [*inside, ".".join([*parent, names.output])]


def _reads(model: nn.Module, any_mix: bool) -> list[tuple[str, AttnRes]]:
    """Each read with the path of its layer."""
    rules = [(without_wrappers(host_of(path)), rule) for path, rule in named_rules(model)]
    reads = [(host, rule) for host, rule in rules if isinstance(rule, AttnRes)]
    hosts = [host for host, _ in reads]
    if (
        not reads
        or len(reads) != reads[0][1].site.writes
        or hosts[::2] != hosts[1::2]
        or len(set(hosts)) * 2 != len(hosts)
    ):
        raise CheckpointError(
            "These names fit one AttnRes chain whose layers each write twice. Pass a model, or the part of "
            "one, that attnres_fx.apply has given such a chain."
        )
    if reads[0][1].site.mix != "mean" and not any_mix:
        raise CheckpointError(
            'fla and Kimi compute mix="mean", and this model has mix="sum". Rewrite with mix="mean"; or, if '
            "a norm follows every read, pass any_mix=True to accept a difference through the norms' epsilon."
        )
    return reads
