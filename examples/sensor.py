"""A classifier of made-up sensor readings. Run it to write its labelled data."""

import numpy as np
import torch
from torch import nn

# A change of air pressure in pascals, and five accelerations.
SPREAD = torch.tensor([500.0, 1, 1, 1, 1, 1])


def readings(count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(4, (count,), generator=random)
    return SPREAD * (torch.randn(count, 6, generator=random) + 3 * torch.eye(6)[labels]), labels


def build() -> tuple[nn.Module, tuple[torch.Tensor]]:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(6, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 4)
    )
    values, labels = readings(500, seed=1)
    optimizer = torch.optim.Adam(model.parameters(), 0.002)
    with torch.enable_grad():
        for _ in range(30):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(values / SPREAD), labels).backward()
            optimizer.step()
    # So that the app can pass its readings as they are.
    model[0].weight.data /= SPREAD
    return model.eval(), (values[:1].clone(),)


if __name__ == "__main__":
    values, labels = readings(400, seed=2)
    np.savez("sensor.npz", reading=values, label=labels)
