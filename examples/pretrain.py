"""Pre-train a small byte-level Llama with Attention Residuals on a text file.

python examples/pretrain.py --text README.md --out runs/pretrain --compile
"""

import argparse
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import attnres_fx


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path, default=Path(__file__))
    parser.add_argument("--out", default="runs/pretrain")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=args.width,
        intermediate_size=3 * args.width,
        num_hidden_layers=args.layers,
        num_attention_heads=4,
    )
    model = attnres_fx.apply(LlamaForCausalLM(config).to(device), blocks=4)
    optimizer = torch.optim.AdamW(attnres_fx.param_groups(model, lr=3e-3, weight_decay=0.1))
    run = torch.compile(model, backend="attnres") if args.compile else model

    windows = torch.tensor(list(args.text.read_bytes())).unfold(0, 64, 1)
    for step in range(args.steps):
        batch = windows[torch.randint(len(windows), (16,))].to(device)
        loss = run(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0 or step == args.steps - 1:
            print(f"step {step} loss {loss.item():.3f}")

    model.save_pretrained(args.out)  # attnres_fx.from_pretrained(args.out) restores it


if __name__ == "__main__":
    main()
