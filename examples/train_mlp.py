"""Train a small classifier. Both the forward and the backward pass run as Stepwell's kernels."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
points = torch.randn(512, 2, device=device)
labels = (points.norm(dim=1) > 1).long()
model = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 2)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)


@torch.compile(backend="stepwell", options={"fallback": "error"})
def loss_of(points, labels):
    return nn.functional.cross_entropy(model(points), labels)


for step in range(201):
    optimizer.zero_grad()
    loss = loss_of(points, labels)
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        print(f"step {step:3}: loss {loss.item():.4f}")
