"""Train with plain DistributedDataParallel.

shardforge build recipes/imagenet.yaml
torchrun --nproc-per-node 2 scripts/examples/train_ddp.py shards/imagenet runs [--resume runs/step-4]
"""

import os

import torch
import torch.distributed.nn  # If DDP imports this later, gloo's threads outlive the group, and can abort the exit.
from common import parse_arguments, tiny_network

import shardforge


def main() -> None:
    arguments = parse_arguments(__doc__)
    device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
    loader = shardforge.loader(arguments.shards / "train", arguments.batch_size, device=device)
    model = torch.nn.parallel.DistributedDataParallel(tiny_network(len(loader.classes)).to(device))
    optimiser = torch.optim.Adam(model.parameters())

    parts, step = {"model": model, "optimiser": optimiser, "loader": loader}, 0
    if arguments.resume:
        saved = torch.load(arguments.resume, map_location=device, weights_only=True)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    arguments.output.mkdir(parents=True, exist_ok=True)
    for epoch in range(loader.epoch, arguments.epochs):  # The state holds the epoch, as well as the place in it.
        for batch in loader:
            loss = torch.nn.functional.cross_entropy(model(batch["image"]), batch["target"])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            step += 1
            if step % arguments.save_every == 0 and torch.distributed.get_rank() == 0:
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save({"step": step, **states}, arguments.output / f"step-{step}")
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    torch.distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    main()
    torch.distributed.destroy_process_group()
