"""The files of a folder, or of a repository on the Hub."""

import functools
import json
from pathlib import Path
from typing import Any

from attnres_fx.errors import CheckpointError
from attnres_fx.saving.files import readable

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)


class Source:
    def __init__(self, name: str, kwargs: dict[str, Any]) -> None:
        self.name = name
        self.hub = {option: kwargs[option] for option in _HUB_OPTIONS if option in kwargs}

    def find(self, file: str) -> str | None:
        from transformers.utils import cached_file

        return cached_file(
            self.name,
            file,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            **self.hub,
        )

    def require(self, file: str) -> str:
        if (found := self.find(file)) is None:
            raise CheckpointError(
                f"{self.name} has no {file}. Pass a whole folder that save_pretrained wrote."
            )
        return found

    def json(self, file: str) -> Any:
        with readable(self.name):
            return json.loads(Path(self.require(file)).read_bytes())

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return self.json("config.json")
