"""The text, as bytes, so that no tokenizer and no encoding is involved."""

import hashlib
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from attnres_fx.errors import OptionError

HELD_OUT_SHARE = 0.1


def standard_library() -> list[Path]:
    return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))


def from_files(paths: Iterable[Path], limit: int) -> Iterator[bytes]:
    for path in paths:
        with path.open("rb") as file:
            yield file.read(limit)


def from_dataset(name: str, column: str) -> Iterator[bytes]:
    """The training split of the Hugging Face data set `PATH` or `PATH:CONFIG`."""
    import datasets

    for row in datasets.load_dataset(*name.split(":", 1), split="train", streaming=True):
        if not isinstance(row.get(column), str):
            raise OptionError(
                f"{name} has no text in column {column!r}. Pass one of {list(row)} to --column."
            )
        yield row[column].encode()


class Corpus:
    """The first `limit` bytes of `documents`, with the last tenth held out."""

    def __init__(self, documents: Iterable[bytes], limit: int, context: int) -> None:
        data = bytearray()
        for document in documents:
            data += document + b"\n"
            if len(data) >= limit:
                break
        del data[limit:]
        held_out = int(len(data) * HELD_OUT_SHARE)
        if held_out <= context:
            needed = round((context + 1) / HELD_OUT_SHARE)
            raise OptionError(f"The text is too short. Pass at least {needed} bytes, or a shorter --context.")
        self.size, self.digest = len(data), hashlib.sha256(data).hexdigest()
        tokens = torch.frombuffer(data, dtype=torch.uint8)
        self._training = tokens[:-held_out].unfold(0, context + 1, 1)
        self._held_out = tokens[-held_out:].unfold(0, context + 1, context)

    def training_batches(self, steps: int, batch: int, seed: int) -> Iterator[Tensor]:
        generator = torch.Generator().manual_seed(seed)
        for _ in range(steps):
            yield self._training[torch.randint(len(self._training), (batch,), generator=generator)]

    def held_out(self, count: int) -> Tensor:
        """Up to `count` windows that do not overlap, spread evenly."""
        return self._held_out[:: max(len(self._held_out) // count, 1)][:count]
