"""One training run, which continues from its checkpoint."""

import itertools
import json
import math
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm import tqdm

from bench.study.model import build
from bench.study.text import Corpus

WARMUP_SHARE = 0.1
History = list[dict[str, float]]  # at each evaluation: step, tokens, loss, wall and cpu seconds


@dataclass(frozen=True)
class Settings:
    """What all runs of a study share."""

    layers: int
    width: int
    context: int
    batch: int
    steps: int
    evaluations: int
    held_out_windows: int
    device: str
    compile: bool


def rate_factor(step: int, steps: int) -> float:
    """A linear warm-up, then a cosine down to a tenth."""
    return min((step + 1) / (WARMUP_SHARE * steps), 0.55 + 0.45 * math.cos(math.pi * step / steps))


@dataclass(frozen=True)
class Run:
    design: str
    seed: int
    rate: float
    settings: Settings
    folder: Path

    @property
    def checkpoint(self) -> Path:
        return self.folder / f"{self.design}-seed{self.seed}-rate{self.rate}.safetensors"

    def history(self) -> History:
        if not self.checkpoint.exists():
            return []
        with safe_open(self.checkpoint, "pt") as file:
            return json.loads(file.metadata()["history"])

    def model(self) -> nn.Module:
        """With the checkpoint's weights, if there is one."""
        settings = self.settings
        model = build(self.design, settings.layers, settings.width, settings.context, self.seed)
        if self.checkpoint.exists():
            model.load_state_dict(_section(load_file(self.checkpoint), "model"))
        return model.to(settings.device)

    def train(self, corpus: Corpus) -> History:
        settings, history = self.settings, self.history()
        done = history[-1] if history else {"step": 0, "wall": 0.0, "cpu": 0.0}
        start, wall, cpu = int(done["step"]), done["wall"], done["cpu"]
        if start == settings.steps:
            return history
        model = self.model()
        optimizer = self._optimizer(model)
        backend = "attnres" if self.design in ("block", "full") else "inductor"
        forward = torch.compile(model, backend=backend) if settings.compile else model
        held_out = corpus.held_out(settings.held_out_windows).to(settings.device)
        if settings.compile:  # outside the clock
            torch.compiler.reset()
            self._loss(forward, next(corpus.training_batches(1, settings.batch, 0))).backward()

        batches = enumerate(corpus.training_batches(settings.steps, settings.batch, self.seed), 1)
        remaining = itertools.islice(batches, start, None)
        progress = tqdm(remaining, self.checkpoint.stem, settings.steps, initial=start, disable=None)
        for step, windows in progress:
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            optimizer.param_groups[0]["lr"] = self.rate * rate_factor(step - 1, settings.steps)
            optimizer.zero_grad()
            self._loss(forward, windows).backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            norm.item()  # waits for the device
            wall, cpu = wall + time.perf_counter() - wall_start, cpu + time.process_time() - cpu_start

            if step * settings.evaluations % settings.steps < settings.evaluations:
                with torch.no_grad():
                    parts = held_out.split(4 * settings.batch)
                    total = sum(len(part) * self._loss(model, part) for part in parts)
                loss, tokens = float(total) / len(held_out), step * settings.batch * settings.context
                history.append({"step": step, "tokens": tokens, "loss": loss, "wall": wall, "cpu": cpu})
                progress.set_postfix(held_out=loss)
                self._save(model, optimizer, history)
        return history

    def _loss(self, model: nn.Module, windows: Tensor) -> Tensor:
        device = torch.device(self.settings.device)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            return model(windows.to(device))

    def _optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        optimizer = torch.optim.Adam(model.parameters(), self.rate, betas=(0.9, 0.95), fused=True)
        if self.checkpoint.exists():
            saved, state = load_file(self.checkpoint), optimizer.state_dict()
            state["state"] = {i: _section(saved, f"adam.{i}") for i in state["param_groups"][0]["params"]}
            optimizer.load_state_dict(state)
        return optimizer

    def _save(self, model: nn.Module, optimizer: torch.optim.Optimizer, history: History) -> None:
        sections = {"model": model.state_dict()}
        sections |= {f"adam.{i}": state for i, state in optimizer.state_dict()["state"].items()}
        tensors = {
            f"{name}/{key}": value for name, section in sections.items() for key, value in section.items()
        }
        partial = self.checkpoint.with_suffix(".partial")
        save_file(tensors, partial, {"history": json.dumps(history)})
        partial.replace(self.checkpoint)


def _section(tensors: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    prefix = f"{name}/"
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
