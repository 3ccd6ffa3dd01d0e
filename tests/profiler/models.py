"""Models that the profiler's tests share."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        hidden = F.gelu(self.up(self.norm(x)))
        return x + self.down(hidden)


class Stack(nn.Module):
    def __init__(self, width, depth=3, checkpointed=False):
        super().__init__()
        self.layers, self.checkpointed = nn.ModuleList(Block(width) for _ in range(depth)), checkpointed

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpointed else layer(x)
        return x.float().square().mean()


def on_meta(**options):
    with torch.device("meta"):
        return Stack(1024, **options).bfloat16(), torch.empty(32768, 1024, dtype=torch.bfloat16)


def training_step(device, width=64, rows=256):
    """(step, its input, the model, the optimizer)."""
    torch.manual_seed(0)
    model = Stack(width, depth=1).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

    def step(x):
        loss = model(F.dropout(x))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step, torch.randn(rows, width, device=device), model, optimizer
