"""Train a Llama with Attention Residuals under FSDP2, from the meta device. A second run resumes the first.

torchrun --standalone --nproc-per-node 2 examples/fsdp2.py --out runs/fsdp2 --compile
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import attnres_fx


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path, default=Path(__file__))
    parser.add_argument("--out", type=Path, default=Path("runs/fsdp2"))
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--steps", type=int, default=100, help="in all, counting those of earlier runs")
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())

    config = LlamaConfig(
        vocab_size=256,
        hidden_size=args.width,
        intermediate_size=3 * args.width,
        num_hidden_layers=args.layers,
        num_attention_heads=4,
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    attnres_fx.apply(model, blocks=4)  # before sharding, so that each layer shards its own queries
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for layer in model.model.layers:
        if args.compile:
            layer.compile(backend="attnres")
        fully_shard(layer, mp_policy=policy)
    fully_shard(model, mp_policy=policy)
    model.to_empty(device=device)
    model.init_weights()
    optimizer = torch.optim.AdamW(attnres_fx.param_groups(model, lr=3e-3, weight_decay=0.1))

    def snapshot(step: int) -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    first = 0
    # A checkpoint's metadata is written last, so only whole ones are found.
    if saved := sorted(args.out.glob("step-*/.metadata")):
        state = snapshot(0)
        dcp.load(state, checkpoint_id=saved[-1].parent)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        first = state["step"]

    windows = torch.tensor(list(args.text.read_bytes())).unfold(0, 64, 1)
    for step in range(first, args.steps):
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        batch = windows[torch.randint(len(windows), (8,))].to(device)
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and (step % 20 == 0 or step == args.steps - 1):
            print(f"step {step} loss {loss.item():.3f}")

    if first < args.steps:
        dcp.save(snapshot(args.steps), checkpoint_id=args.out / f"step-{args.steps:08}")
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(1)  # DTensor keeps gloo's threads alive, and one that frees a tensor during exit aborts


if __name__ == "__main__":
    main()
