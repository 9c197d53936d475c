"""What differs between transformers and diffusers when a saved model is loaded without its reads."""

import abc
import contextlib
import copy
import importlib
import logging
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from attnres_fx.errors import OptionError
from attnres_fx.integrations.diffusers import unmarked
from attnres_fx.integrations.huggingface import overrides_for, remove_marks
from attnres_fx.saving.source import Source


class Library(abc.ABC):
    name: str
    base_class: str
    weights_stem: str
    prefers_shards: bool  # when earlier saves left both shards and a single file
    logger: str
    report: str  # part of the log message that lists unexpected weights

    @abc.abstractmethod
    def class_name(self, config: dict[str, Any]) -> Any: ...

    @abc.abstractmethod
    def load(self, model_class: Any, source: Source, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The plain model and its loading info, in spite of the config's refusal."""

    def saved_names(self, model: Any, key: str, tensor: Tensor) -> list[str]:
        return [key]

    def saved_class(self, config: dict[str, Any]) -> Any:
        package, name = importlib.import_module(self.name), str(self.class_name(config))
        found = getattr(package, name, None)
        if not (isinstance(found, type) and issubclass(found, getattr(package, self.base_class))):
            raise OptionError(
                f"{self.name} has no model named {name}. Pass that class, or an Auto class, as model_class."
            )
        return found

    def weight_files(self, source: Source, variant: str | None) -> set[str]:
        suffix = f".{variant}" if variant else ""
        single = f"{self.weights_stem}{suffix}.safetensors"
        index = f"{self.weights_stem}.safetensors.index{suffix}.json"
        if (self.prefers_shards or not source.find(single)) and source.find(index):
            return set(source.json(index)["weight_map"].values())
        return {single}

    @contextlib.contextmanager
    def held_report(self) -> Iterator[None]:
        """The load report would call the queries unexpected. It is shown only if the load fails."""
        logger = logging.getLogger(self.logger)
        held: list[logging.LogRecord] = []

        def passes(record: logging.LogRecord) -> bool:
            if self.report in record.getMessage():
                held.append(record)
            return record not in held

        logger.addFilter(passes)
        try:
            yield
            held.clear()
        finally:
            logger.removeFilter(passes)
            for record in held:
                logger.handle(record)


class _Transformers(Library):
    name, base_class = "transformers", "PreTrainedModel"
    weights_stem, prefers_shards = "model", False
    logger, report = "transformers.modeling_utils", "LOAD REPORT"

    def class_name(self, config: dict[str, Any]) -> Any:
        return (config.get("architectures") or [None])[0]

    def load(self, model_class: Any, source: Source, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if hasattr(kwargs.get("config"), "sub_configs"):
            kwargs = {**kwargs, "config": copy.deepcopy(kwargs["config"])}
            remove_marks(kwargs["config"])
        else:
            kwargs = overrides_for(source.config) | kwargs
        model, info = model_class.from_pretrained(source.name, output_loading_info=True, **kwargs)
        remove_marks(model.config)
        return model, info

    def saved_names(self, model: Any, key: str, tensor: Tensor) -> list[str]:
        """transformers saves some models under their older names."""
        from transformers.core_model_loading import WeightRenaming, revert_weight_conversion

        # The other conversions leave the reads alone, and a quantiser's cannot be reversed.
        renamings = [step for step in model._weight_conversions if isinstance(step, WeightRenaming)]
        renamer = SimpleNamespace(_weight_conversions=renamings, config=model.config)
        return [key, *revert_weight_conversion(renamer, {key: tensor})]


class _Diffusers(Library):
    name, base_class = "diffusers", "ModelMixin"
    weights_stem, prefers_shards = "diffusion_pytorch_model", True
    logger, report = "diffusers.models.modeling_utils", "were not used"

    def class_name(self, config: dict[str, Any]) -> Any:
        return config.get("_class_name")

    def load(self, model_class: Any, source: Source, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        from diffusers import ModelMixin

        if not issubclass(model_class, ModelMixin):  # AutoModel
            model_class = self.saved_class(source.config)

        def load_config(*args: Any, **options: Any) -> tuple[Any, ...]:
            config, *rest = model_class.load_config(*args, **options)
            return unmarked(config), *rest

        # `from_pretrained` takes no config, so a subclass supplies one and builds the class itself.
        methods = dict(load_config=staticmethod(load_config), from_config=model_class.from_config)
        loader: Any = type(model_class.__name__, (model_class,), methods)
        return loader.from_pretrained(
            source.name, output_loading_info=True, **kwargs | {"use_safetensors": True}
        )


def library_of(config: dict[str, Any]) -> Library:
    return _Diffusers() if "_diffusers_version" in config else _Transformers()
