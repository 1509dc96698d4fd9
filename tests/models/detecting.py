"""A detector whose input says where its boxes are, and pictures for it with COCO's labels."""

import torch

PICTURES, ANCHORS = 24, 6


class Detector(torch.nn.Module):
    def __init__(self, joins):
        super().__init__()
        self.joins = joins

    def forward(self, x):
        corners, scores = x[..., :4] * torch.full((4,), 600.0), x[..., 4:].sigmoid()
        return torch.cat([corners, scores], -1) if self.joins else (corners, scores)


def joined():
    return Detector(joins=True).eval(), (samples()[0][0][None],)


def apart():
    return Detector(joins=False).eval(), joined()[1]


def boxes(outputs):
    (rows,) = outputs if torch.is_tensor(outputs) else torch.cat(outputs, -1)
    scores, classes = rows[:, 4:].max(1)
    return [torch.column_stack([rows[:, :4], scores, classes])[scores > 0.5]]


def samples():
    random, made = torch.Generator().manual_seed(0), []
    for _ in range(PICTURES):
        start, size = torch.rand(2, ANCHORS, 2, generator=random) * 0.4 + 0.1
        logits = torch.randn(ANCHORS, 2, generator=random)
        picture = torch.cat([start, start + size, logits + logits.sign()], 1)
        moved = torch.cat([start + 0.05 * torch.rand(ANCHORS, 2, generator=random), size], 1) * 600
        labels = zip(moved.tolist(), logits.argmax(1).tolist(), strict=True)
        made.append((picture, [{"bbox": box, "category_id": kind} for box, kind in labels]))
    return made
