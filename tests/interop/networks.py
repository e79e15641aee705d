"""Small dense networks in the styles that people write them, on stock torch alone."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.support import scramble


class Grow(nn.Module):
    """A bottleneck layer that concatenates its own input and output."""

    def __init__(self, width, k=3, new_first=False, rate=0.0):
        super().__init__()
        self.a, self.squeeze = nn.BatchNorm2d(width), nn.Conv2d(width, 2 * k, 1, bias=False)
        self.b, self.spread = (
            nn.BatchNorm2d(2 * k, momentum=None),
            nn.Conv2d(2 * k, k, 3, padding=1),
        )
        self.new_first, self.rate, self.act = new_first, rate, F.relu

    def forward(self, x):
        new = self.spread(self.b(self.squeeze(self.act(self.a(x)))).relu_())
        if self.rate > 0:
            new = F.dropout(new, p=self.rate, training=self.training)
        return torch.cat((new, x) if self.new_first else (x, new), dim=1)


def nested(layers=3, k=3, **options):
    width = 4 + layers * k
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1),
        nn.Sequential(*(Grow(4 + i * k, k, **options) for i in range(layers))),
        *(nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, 4, 1), nn.AvgPool2d(2)),
    )


class Lists(nn.Module):
    """One forward with no layer modules, no bottleneck, and only the new channels as its output."""

    def __init__(self, layers=3):
        super().__init__()
        self.norms = nn.ModuleList(nn.BatchNorm2d(3 + 2 * i) for i in range(layers))
        self.convs = nn.ModuleList(nn.Conv2d(3 + 2 * i, 2, 3, 1, 2, 2) for i in range(layers))
        self.drop = nn.Dropout2d(0.2)

    def forward(self, x):
        seen = [x]
        for norm, conv in zip(self.norms, self.convs):
            seen.append(self.drop(conv(F.leaky_relu(norm(torch.cat(seen, 1)), 0.1, True))))
        return torch.cat(seen[1:], 1)


class Residual(nn.Module):
    def __init__(self, width=3, k=2, layers=4):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(width + i * k, k, 3, 1, 1) for i in range(layers))
        self.merge = nn.Conv2d(width + layers * k, width, 1)

    def forward(self, x):
        seen = [x]
        for conv in self.convs:
            seen.append(F.leaky_relu(conv(self.read(torch.cat(seen, 1))), 0.2, inplace=True))
        return x + self.merge(torch.cat(seen, 1)) / 5

    def read(self, joined):
        return joined


class PostNorm(nn.Module):
    def __init__(self, width=3, layers=4):
        super().__init__()
        self.steps = nn.ModuleList(
            nn.Sequential(
                nn.ConstantPad2d((1, 1, 2**i, 0), 0.0),
                nn.Conv2d(width * (i + 1), width, (2, 3), dilation=(2**i, 1)),
                nn.InstanceNorm2d(width, affine=True),
                nn.PReLU(width),
            )
            for i in range(layers)
        )

    def forward(self, x):
        for step in self.steps:
            new = step(x)
            x = torch.cat([new, x], 1)
        return new


class Conditioned(Residual):
    """More arguments than features, and more results."""

    def forward(self, x, gain=1.0, *, shift=None):
        return {"image": super().forward(x if shift is None else x + shift) * gain, "gain": gain}


class Grows(nn.Module):
    """`make(channels)` gives a layer that adds 4. `carry` is done to the earlier features."""

    def __init__(self, make, depth, carry=None):
        super().__init__()
        self.layers = nn.ModuleList(make(4 * (i + 1)) for i in range(depth))
        self.carry = carry or nn.Identity()

    def forward(self, x):
        for layer in self.layers:
            x = torch.cat([self.carry(x), layer(x)], 1)
        return x


def flat():
    first, second = nested(), nested(new_first=True)
    return nn.Sequential(first[0], *first[1], *first[2:], *second[1])


def group_normed():
    model = nested()
    for layer in model[1]:
        layer.a, layer.act = nn.GroupNorm(1, layer.a.num_features), F.mish
    return model


# Each with the route that its blocks take.
NETWORKS = {
    "nested": (lambda: nested(rate=0.2), "fused"),
    "new first": (lambda: nested(new_first=True, rate=0.2), "fused"),
    "flat": (flat, "fused"),
    "lists": (Lists, "fused"),
    "residual": (lambda: nn.Sequential(Residual(), Residual()), "recipes"),
    "post-norm": (PostNorm, "recipes"),
    "group norm": (group_normed, "recipes"),
}


def build(name):
    return scramble(NETWORKS[name][0]()).double()
