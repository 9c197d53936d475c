"""The versioned list of `apply` calls that a checkpoint stores, and its replay on a plain model."""

from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from typing import Any

from torch import nn

from attnres_fx.applied import named_rules
from attnres_fx.errors import CheckpointError, OptionError
from attnres_fx.options import Options
from attnres_fx.passes.plan import common_path
from attnres_fx.rules import Rule
from attnres_fx.rules.stamp import FORMAT_VERSION, versioned

RECORD_KEY = "attnres"
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


@dataclass(frozen=True)
class Rewrite:
    module: str
    options: dict[str, Any]


def without_wrappers(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)


def host_of(rule_path: str) -> str:
    """The path of the module that a rule was added to, whatever has wrapped the rule since."""
    return f".{rule_path}".rpartition(".attnres_")[0][1:]


def is_under(path: str, parent: str) -> bool:
    return not parent or f"{path}.".startswith(f"{parent}.")


def record_of(model: nn.Module) -> dict[str, Any]:
    calls = {
        path: vars(module)["_attnres"].options
        for path, module in model.named_modules()
        if "_attnres" in vars(module)
    }
    rest = [(path, rule) for path, rule in named_rules(model) if not any(is_under(path, at) for at in calls)]
    if rest:
        calls[""] = _options_of_part(rest)
    rewrites = [{"module": without_wrappers(at), "options": _as_json(calls[at])} for at in calls]
    return {"version": FORMAT_VERSION, "rewrites": rewrites}


def _options_of_part(rules: list[tuple[str, Rule]]) -> Options:
    """`apply` was given a larger model, whose chains have other numbers and paths."""
    options = vars(rules[0][1])["_attnres_options"]
    if options.chains is None:
        return options
    hosts: dict[int, list[str]] = {}
    for path, rule in rules:
        hosts.setdefault(rule.site.chain, []).append(without_wrappers(host_of(path)))
    return replace(options, chains=[common_path(paths) for paths in hosts.values()])


def _as_json(options: Options) -> dict[str, Any]:
    found = {field.name: getattr(options, field.name) for field in fields(options)}
    found["chains"] = None if options.chains is None else options.picks
    found["rule"] = options.rule if isinstance(options.rule, str) else {"class": options.rule.__name__}
    return found


def rewrites_in(record: Any, rule: type[Rule] | None) -> list[Rewrite]:
    """A class is never imported by a name found in a file, so a custom rule comes from the caller."""
    entries = versioned(record).get("rewrites")
    try:
        rewrites = [Rewrite(**entry) for entry in entries]  # type: ignore[union-attr]
        for rewrite in rewrites:
            if isinstance(custom := rewrite.options["rule"], dict):
                if rule is None:
                    raise CheckpointError(
                        f"The checkpoint uses the rule {custom['class']}. Pass it as rule=."
                    )
                rewrite.options["rule"] = rule
            Options.of(**rewrite.options)
    except (KeyError, TypeError, OptionError) as error:
        raise CheckpointError(f"The checkpoint's AttnRes settings are damaged: {error!r}") from error
    if not rewrites:
        raise CheckpointError("The checkpoint's AttnRes settings are damaged: they list no rewrite.")
    return rewrites


def require_none(keys: Collection[str], problem: str, fix: str) -> None:
    if keys:
        shown = ", ".join(sorted(keys)[:4]) + (f" and {len(keys) - 4} more" if len(keys) > 4 else "")
        raise CheckpointError(f"{problem}: {shown}. {fix}")
