import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

PROGRAM = """
import sys
sys.modules["triton"] = sys.modules["transformers"] = None  # importing either now fails

import torch
import attnres_fx
import attnres_fx.backend

layer = torch.nn.TransformerEncoderLayer(8, 2, 8, norm_first=True)
model = attnres_fx.apply(torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))
model(torch.randn(3, 8)).sum().backward()
print(len(attnres_fx.queries(model)), attnres_fx.passes.__file__)
"""


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = [
        f"attnres_fx.{path.name}"
        for path in (ROOT / "attnres_fx").iterdir()
        if (path / "__init__.py").exists()
    ]
    assert sorted(listed) == sorted(["attnres_fx", *found])


@pytest.mark.slow
def test_a_wheel_runs_outside_the_checkout_without_triton_or_transformers(tmp_path):
    source, target = tmp_path / "source", tmp_path / "site"
    for name in ("attnres_fx", "passes", "codegen"):  # as a checkout without symlinks has them
        shutil.copytree(
            ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "passes", "codegen")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target, source], check=True
    )

    templates = {
        path.name for folder in ("attnres_fx", "codegen") for path in (ROOT / folder).rglob("*.jinja")
    }
    assert templates and {path.name for path in target.rglob("*.jinja")} == templates
    environment = os.environ | {"PYTHONPATH": str(target)}
    printed = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, text=True
    )
    assert printed.startswith(f"4 {target}")
