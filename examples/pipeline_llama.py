"""Train a Hugging Face Llama with AttnRes on a pipeline, to predict the next byte of a text file.

torchrun --nproc-per-node 2 examples/pipeline_llama.py --size tiny
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import save_file
from torch.distributed.pipelining import Schedule1F1B, ScheduleInterleaved1F1B
from transformers import LlamaConfig, LlamaForCausalLM

import attnres_fx
from attnres_fx.pipeline import partition

# layers, width, tokens a sequence, learning rate
SIZES = {"tiny": (4, 64, 32, 3e-3), "small": (12, 768, 512, 6e-4), "large": (32, 2048, 2048, 3e-4)}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument(
        "--text", type=Path, default=Path(argparse.__file__), help="default: argparse's source"
    )
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--stages-per-rank", type=int, default=2)
    parser.add_argument("--microbatches", type=int, default=8, help="of one sequence each")
    parser.add_argument("--checkpoint", action="store_true", help="recompute each sublayer in backward")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--save", type=Path, help="a folder for one safetensors file a stage")
    return parser.parse_args()


def loss_fn(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), target.flatten())


def main() -> None:
    options = parse_arguments()
    layers, width, tokens, learning_rate = SIZES[options.size]
    text = torch.tensor(list(options.text.read_bytes()))
    if len(text) <= tokens:
        raise SystemExit(f"{options.text} has {len(text)} bytes. Pass a file with more than {tokens}.")
    device = torch.device(options.device)
    if device.type != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(dist.get_default_backend_for_device(device))
    rank = dist.get_rank()

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        tie_word_embeddings=True,
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    attnres_fx.apply(model, blocks=min(layers, 8))
    plan = partition(
        model,
        torch.zeros(1, tokens, dtype=torch.long),
        ranks=dist.get_world_size(),
        stages_per_rank=options.stages_per_rank,
        checkpoint=options.checkpoint,
    )
    if rank == 0:
        print(plan, flush=True)

    stages = plan.stages(rank, device)  # only now, and only these, get memory
    if len(stages) == 1:
        schedule = Schedule1F1B(stages[0], options.microbatches, loss_fn=loss_fn)
    else:
        schedule = ScheduleInterleaved1F1B(stages, options.microbatches, loss_fn=loss_fn)
    optimizer = torch.optim.AdamW([p for stage in stages for p in stage.submod.parameters()], learning_rate)

    windows, sampler = text.unfold(0, tokens + 1, 1), torch.Generator().manual_seed(0)
    for step in range(options.steps):
        batch = windows[torch.randint(len(windows), (options.microbatches,), generator=sampler)].to(device)
        losses: list[torch.Tensor] = []
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
            schedule.step(batch[:, :-1], target=batch[:, 1:], losses=losses, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        if losses:
            print(f"step {step} loss {torch.stack(losses).mean().item():.3f}", flush=True)

    if options.save:
        options.save.mkdir(parents=True, exist_ok=True)
        for stage in stages:
            save_file(stage.submod.state_dict(), options.save / f"stage-{stage.stage_index}.safetensors")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
