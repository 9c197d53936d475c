"""Let Trainer and accelerate name the backend."""

from typing import Any


def admit_backend() -> None:
    """They check `torch_compile_backend` against an enum of torch's own backends."""
    from accelerate.utils import DynamoBackend

    member: Any = str.__new__(DynamoBackend, "ATTNRES")
    member._name_ = member._value_ = "ATTNRES"
    DynamoBackend._missing_ = staticmethod(lambda value: member if value == "ATTNRES" else None)
