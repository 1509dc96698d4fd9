"""Models with state, loops and several methods."""

import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import while_loop
from torch._higher_order_ops.scan import scan

import opgap


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(16, 16), nn.Linear(16, 4)
        self.register_buffer("level", torch.zeros(1, 16))

    def forward(self, x):
        self.level.mul_(0.9).add_(self.stem(x))
        return self.head(self.level)


def leaky():
    return Leaky().eval(), (torch.randn(1, 16),)


class DelayLine(nn.Module):
    """ExecuTorch 1.6 loses the write of one buffer's value to another."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 4)
        self.register_buffer("older", torch.zeros(1, 8))
        self.register_buffer("newer", torch.zeros(1, 8))

    def forward(self, x):
        y = self.head(x + self.older)
        self.older.copy_(self.newer)
        self.newer.copy_(x)
        return y


def delay_line():
    return DelayLine().eval(), (torch.randn(1, 8),)


class Ring(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 2)
        self.register_buffer("frames", torch.zeros(4, 3))

    def forward(self, x):
        self.frames[:, :-1] = self.frames[:, 1:].clone()
        self.frames[:, -1] = x
        return self.head(self.frames)


def ring():
    return Ring().eval(), (torch.randn(4),)


class Forgetful(Leaky):
    """Once it is exported, it keeps less of its state."""

    def forward(self, x):
        self.level.mul_(0.5 if torch.compiler.is_exporting() else 0.9).add_(self.stem(x))
        return self.head(self.level)


def forgetful():
    return nn.Sequential(nn.Tanh(), Forgetful()).eval(), (torch.randn(1, 16),)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def wrong_in_its_input():
    """The portable remainder is wrong for negative integers, and only the input shows it."""

    def step(x, ids):
        ids.remainder_(7)
        return x * 2

    return Function(step), (torch.randn(4), torch.arange(-8, 8))


def scanning(body):
    return Function(lambda x: scan(body, torch.zeros(8), x * 2)[1] + 1), (torch.randn(6, 8),)


def scan_filter():
    def body(carry, x):
        carry = 0.5 * carry + torch.tanh(x)
        return carry, carry.clone()

    return scanning(body)


def scan_ring_index():
    def body(carry, x):
        slot = ((x * 10).long() % 7).float()
        return carry + slot, carry * 0.5 + slot

    return scanning(body)


def map_in_scan():
    def body(carry, x):
        rows = map_rows(lambda row: (row * 10).long() % 7, x.reshape(2, 4))
        return carry + x, rows.flatten() + carry

    return scanning(body)


def map_ring_index():
    return Function(lambda x: map_rows(lambda row: (row * 10).long() % 7 * 0.5, x)), (
        torch.randn(4, 8),
    )


def while_counting():
    def run(x):
        return while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x.tanh()), (torch.tensor(0), x))[
            1
        ]

    return Function(lambda x: run(x * 2) + 1), (torch.randn(4),)


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(8, 8), nn.Linear(8, 5)
        self.register_buffer("seen", torch.zeros(8))

    def listen(self, frames):
        heard = self(frames).tanh()
        self.seen.copy_(self.seen * 0.5 + heard.mean(0))
        return heard

    def forward(self, frames):
        return self.stem(frames)

    def forget(self):
        self.seen.zero_()


def summing():
    class Listening(Memory):
        def forward(self, frames):
            return self.seen.add_(frames.sum(0)) * 2

    return Listening().eval(), (torch.randn(3, 8),)


class Speaker(nn.Module):
    """It knows the shared buffer by another name, and has another buffer of that one's name."""

    def __init__(self, memory):
        super().__init__()
        self.memory, self.embed = memory, nn.Embedding(5, 8)
        self.register_buffer("seen", torch.zeros(8))

    def forward(self, token):
        self.seen.copy_(self.seen + self.embed(token)[0])
        return {"logits": self.memory.head(self.memory.seen + self.seen), "nothing": None}


def methods():
    memory = Memory().eval()
    return {
        "listen": (memory.listen, (torch.randn(6, 8),)),
        "speak": (Speaker(memory).eval(), (torch.tensor([0]),)),
        "forget": (memory.forget, ()),
    }


def undriven():
    return opgap.Model(methods=methods())


def converse(methods):
    said = [0]
    for length in (3, 11):
        methods["listen"](torch.randn(length, 8))
        for _ in range(2):
            logits = methods["speak"](token=torch.tensor(said[-1:]))["logits"]
            said.append(int(logits.argmax()))
        methods["forget"]()
    return said


def driven():
    frames = {"frames": {0: torch.export.Dim("length", min=2, max=12)}}
    return opgap.Model(methods(), converse, dynamic_shapes={"listen": frames})


def driven_past_its_shapes():
    return opgap.Model(methods(), converse)


def misled():
    """On its own outputs, the wrong remainder sends the loop another way."""

    def drive(methods):
        number, steps = torch.tensor([-3]), []
        for _ in range(3):
            number = methods["double"](methods["wrap"](number))
            steps.append(int(number))
        return steps

    example = (torch.tensor([1]),)
    wrap, double = Function(lambda x: x % 7), Function(lambda x: x * 2)
    return opgap.Model({"double": (double, example), "wrap": (wrap, example)}, drive)


def two_layers():
    first, second, example = nn.Linear(8, 8).eval(), nn.Linear(8, 3).eval(), (torch.randn(1, 8),)
    methods = {"first": (first, example), "second": (second, example)}
    return opgap.Model(methods, lambda methods: methods["second"](methods["first"](*example)))


def growing():
    first = nn.Linear(8, 8).eval()
    length = {0: torch.export.Dim("length", min=2, max=4)}

    def drive(methods):
        return [methods["first"](torch.randn(rows, 8)).numpy() for rows in (2, 4)]

    return opgap.Model({"first": (first, (torch.randn(2, 8),))}, drive, {"first": (length,)})
