"""The state-dict entry that says which settings a rule's weights were trained under."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from attnres_fx.errors import CheckpointError

FORMAT_VERSION = 1
STAMP_KEY = "_extra_state"


class Stamped(nn.Module):
    """The stamp is extra state, since a buffer would make DDP communicate on every forward."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.settings = settings
        # accelerate loads only the names that it finds among parameters and buffers.
        self.register_buffer(STAMP_KEY, None, persistent=False)

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        return self.get_extra_state() if name == STAMP_KEY else found

    def get_extra_state(self) -> Tensor:
        # Loaders that fill tensors in place compare only shapes, so the length shows block size and mix.
        text = json.dumps({"version": FORMAT_VERSION, **self.settings})
        return to_bytes(text + "  " * self.settings["block_size"])

    def set_extra_state(self, state: Any) -> None:
        if isinstance(state, Tensor) and state.is_meta:
            return
        saved = versioned(from_bytes(state))
        if names := [name for name, value in self.settings.items() if saved.get(name) != value]:
            theirs, ours = (
                ", ".join(f"{n}={side.get(n)!r}" for n in names) for side in (saved, self.settings)
            )
            raise CheckpointError(
                f"The weights were saved with {theirs}, and this model has {ours}. "
                f"Load them into a fresh model rewritten with {theirs}."
            )


def check_stamps(model: nn.Module, state: Mapping[str, Any], prefix: str = "") -> None:
    """Refuse before any weight is copied, where each rule would refuse only when its turn comes."""
    for path, module in model.named_modules(prefix=prefix.rstrip(".")):
        key = f"{path}.{STAMP_KEY}".replace("_checkpoint_wrapped_module.", "")
        if isinstance(module, Stamped) and key in state:
            module.set_extra_state(state[key])


def to_bytes(text: str) -> Tensor:
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def from_bytes(tensor: Any) -> Any:
    """Every byte is exact in bf16 and fp16, so a cast of the whole state dict does no harm."""
    try:
        return json.loads(bytes(map(round, tensor.tolist())))
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise CheckpointError(
            f"The AttnRes settings among the weights are damaged ({error}). "
            f"Copy entries named {STAMP_KEY} as they are when converting or averaging checkpoints."
        ) from error


def versioned(entry: Any) -> dict[str, Any]:
    """`entry`, once it is known to be in a format that this release reads."""
    version = entry.get("version") if isinstance(entry, dict) else None
    if type(version) is not int or version < 1:
        raise CheckpointError("The checkpoint's AttnRes settings are damaged: they have no format version.")
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"The checkpoint has format version {version}, and this attnres_fx reads up to {FORMAT_VERSION}. "
            "Upgrade attnres_fx."
        )
    return entry
