"""Train a small model on one long packed sequence that is spread over several processes.

torchrun --nproc-per-node=2 --master-addr=127.0.0.1 examples/distributed.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import keyspan as ks
import keyspan.distributed

LENGTH, VOCABULARY, DIM, HEADS = 4096, 32, 64, 2


class Model(nn.Module):
    """One attention layer. All but attention works token by token, so it runs on a shard as is."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, DIM)
        self.project = nn.Linear(DIM, 3 * DIM)
        self.predict = nn.Linear(DIM, VOCABULARY)

    def forward(self, tokens, layout):
        x = self.embed(tokens)
        q, k, v = self.project(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        out = keyspan.distributed.attention(q, k, v, layout)
        return self.predict(x + out.transpose(1, 2).flatten(2))


def batch():
    """Documents that each use two tokens only, so that attention helps to guess the next one."""
    ids = (torch.rand(1, LENGTH) < 1 / 256).cumsum(1)
    pairs = torch.randint(VOCABULARY, (int(ids.max()) + 1, 2))
    tokens = pairs[ids, torch.randint(2, ids.shape)]
    return tokens, tokens.roll(-1, 1), ks.documents(ids) & ks.causal(LENGTH)


def train(model, optimizer):
    for step in range(41):
        tokens, targets, mask = batch()
        layout = keyspan.distributed.Layout(mask)
        logits = model(layout.shard(tokens, dim=1), layout)
        losses = cross_entropy(logits.mT, layout.shard(targets, dim=1), reduction="none")
        loss = layout.gather(losses, dim=1).mean()
        optimizer.zero_grad()
        # Each rank gets its shard's part of a weight's gradient, and DDP averages the parts.
        (loss * dist.get_world_size()).backward()
        optimizer.step()
        if dist.get_rank() == 0 and step % 10 == 0:
            print(f"step {step:2}  loss {loss.item():.4f}  {layout}")


if __name__ == "__main__":
    torch.manual_seed(0)  # every rank draws the same batches
    model = Model()
    # Before the group: what an optimizer imports would keep gloo's threads alive into the exit.
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    dist.init_process_group("gloo")
    train(DistributedDataParallel(model), optimizer)
    dist.destroy_process_group()
