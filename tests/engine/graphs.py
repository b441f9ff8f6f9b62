"""Random training programs: a graph of live objects, and the code that trains it through its own references."""

import argparse
import dataclasses
import random
from collections import OrderedDict, defaultdict, deque
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

from recordable import Recordable

WIDTH = 3
OPTIMIZERS = [
    *(optim.Adam, optim.AdamW, optim.Adagrad, optim.NAdam, optim.RMSprop, optim.Rprop, optim.ASGD),
    partial(optim.SGD, momentum=0.9),
    partial(optim.Adam, amsgrad=True),
]
SCHEDULERS = [
    partial(lr_scheduler.StepLR, step_size=2, gamma=0.7),
    partial(lr_scheduler.MultiStepLR, milestones=[1, 5], gamma=0.6),
    partial(lr_scheduler.LinearLR, total_iters=6),
    partial(lr_scheduler.CosineAnnealingLR, T_max=9),
    partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=2, T_mult=2),
    partial(lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=20, cycle_momentum=False),
    partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 0.9**step),
]
GENERATORS = [
    (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda source: torch.rand((), generator=source).item(),
    ),
    (np.random.default_rng, lambda source: source.normal()),
    (np.random.RandomState, lambda source: source.normal()),
    (random.Random, lambda source: source.gauss()),
]


class Block(nn.Module):
    def __init__(self, layers, changing):
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.register_buffer("mean", torch.rand(WIDTH))
        self.register_buffer("cache", torch.ones(WIDTH), persistent=False)
        self.scale, self.temperature, self.changing = torch.ones(WIDTH), 1.0, changing

    def forward(self, x):
        x = self.layers(x).tanh()
        self.mean.lerp_(x.detach().mean(0), 0.1)
        if self.changing:
            self.cache, self.scale = self.cache * 0.9, self.scale + 0.1
            self.temperature *= 0.95
        return (x - self.mean) * self.cache * self.scale.to(x.dtype) * self.temperature


class Wrapper:
    """Shares the groups of another optimizer, and acts like Lookahead, or like SAM if it has a radius."""

    def __init__(self, inner, radius):
        if isinstance(self, optim.Optimizer):
            super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.param_groups, self.state = inner, inner.param_groups, defaultdict(dict)
        self.radius, self.calls = radius, 0

    def step(self, closure):
        self.calls += 1
        weights = [
            weight for group in self.param_groups for weight in group["params"] if weight.requires_grad
        ]
        if self.radius:
            closure()
            for weight in weights:
                self.state[weight]["before"] = weight.detach().clone()
                weight.data += self.radius * weight.grad
            loss = closure()
            for weight in weights:
                weight.data.copy_(self.state[weight]["before"])
            self.inner.step()
            return loss
        loss = self.inner.step(closure)
        for weight in weights if self.calls % 2 else ():
            slow = self.state[weight].setdefault("slow", weight.detach().clone())
            weight.data.copy_(slow.lerp_(weight.data, 0.5))
        return loss


class Forwarding(Wrapper):
    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups


class Partial(Wrapper):
    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class WrapperOptimizer(Wrapper, optim.Optimizer): ...


class ForwardingOptimizer(Forwarding, optim.Optimizer): ...


class PartialOptimizer(Partial, optim.Optimizer): ...


WRAPPERS = [Wrapper, Forwarding, Partial, WrapperOptimizer, ForwardingOptimizer, PartialOptimizer]


class Agent:
    def __init__(self):
        self.net, self.updates = nn.Linear(WIDTH, 1), 0
        self.optimizer = optim.Adam(self.net.parameters(), lr=0.01)

    def save(self, folder):
        torch.save((self.net.state_dict(), self.optimizer.state_dict(), self.updates), folder / "agent.pt")
        return True

    @classmethod
    def load(cls, folder):
        agent = cls()
        weights, moments, agent.updates = torch.load(folder / "agent.pt")
        agent.net.load_state_dict(weights)
        agent.optimizer.load_state_dict(moments)
        return agent


class RecordableAgent(Agent, Recordable): ...


class AgentWithClosure(Agent):
    def __init__(self):
        super().__init__()
        self.act = lambda observation: self.net(observation)


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@dataclasses.dataclass
class Pair:
    first: object
    second: object = None


class Graph:
    """`state` is what a script would save, and `kept` the objects that its variables would refer to.

    The seed `structure` decides the classes, the shapes and the settings. The seed `values` decides the tensors,
    the arrays, the generators and the order of named entries. With `changing`, training changes plain attributes
    of modules. With `replaceable`, there may be agents that a restore has to replace.
    """

    def __init__(self, structure, values, *, changing, replaceable):
        self.random, self.order = random.Random(structure), random.Random(values)
        self.changing, self.replaceable = changing, replaceable
        self.kept, self.parts, self.updates = [], [], []
        torch.manual_seed(values)
        for add in [
            self.add_learner,
            *self.random.choices([self.add_learner, self.add_agent, self.add_replay], k=2),
        ]:
            add()
        shareable = [part for part in self.parts if replaceable or not isinstance(part, Agent)]
        self.parts += self.random.sample(shareable, self.random.randint(0, 2))
        self.random.shuffle(self.parts)
        for _ in range(self.random.randint(0, len(self.parts))):
            self.nest()
        self.state = self.named(self.parts) | {"step": 0}

    def train(self, steps):
        for _ in range(steps):
            self.state["step"] += 1
            for update in self.updates:
                update()

    def chance(self, probability):
        return self.random.random() < probability

    def add(self, part, *, entry=True):
        self.kept.append(part)
        if entry:
            self.parts.append(part)
        return part

    def named(self, parts):
        items = [(f"{type(part).__name__.lower()}{index}", part) for index, part in enumerate(parts)]
        return dict(self.order.sample(items, len(items)))

    def nest(self):
        """Move one or two parts into a new holder, to which they may refer back."""
        parts = [self.parts.pop() for _ in range(min(len(self.parts), self.random.randint(1, 2)))]
        named = self.named(parts)
        holders = [named, OrderedDict(named), parts, tuple(parts), deque(parts), Pair(*parts)]
        holders += [Plain(**named), SimpleNamespace(**named), argparse.Namespace(**named)]
        holder = self.random.choice(holders)
        if self.chance(0.25) and (self.changing or all(hasattr(part, "state_dict") for part in parts)):
            holder = nn.Module()
            for name, part in named.items():
                setattr(holder, name, part)
        elif isinstance(parts[0], Plain | Block) and not hasattr(parts[0], "owner") and self.chance(0.4):
            parts[0].owner = holder
        self.parts.insert(self.random.randint(0, len(self.parts)), self.add(holder, entry=False))

    def add_generator(self):
        make, draw = self.random.choice(GENERATORS)
        return partial(draw, self.add(make(self.order.getrandbits(32))))

    def block(self, depth):
        first, last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        middle = self.random.choice([nn.BatchNorm1d(WIDTH), nn.LayerNorm(WIDTH), nn.Dropout(0.2)])
        if self.chance(0.4):
            last.weight = first.weight
        first.bias.requires_grad_(self.chance(0.6))
        inner = [self.block(depth - 1)] if depth else []
        return Block([first, middle, *inner, last], self.changing and self.chance(0.6))

    def add_learner(self):
        net, draw = self.add(self.block(self.random.randint(0, 1))), self.add_generator()
        weights = masters = list(net.parameters())
        if self.chance(0.3):
            masters = [nn.Parameter(weight.detach().clone(), weight.requires_grad) for weight in weights]
            net.bfloat16()
        elif self.changing and self.chance(0.3):
            self.updates += [partial(net.requires_grad_, True), net.eval]
        if self.chance(0.5):
            self.add_average(net)
        optimizer = self.add_optimizer(masters, net)

        def closure():
            net.zero_grad()
            loss = (net(torch.randn(4, WIDTH, dtype=weights[0].dtype)) - draw()).square().mean()
            loss.backward()
            for weight, master in zip(weights, masters, strict=True):
                master.grad = None if weight.grad is None else weight.grad.float()
            return loss

        def update():
            optimizer.step(closure)
            for weight, master in zip(weights, masters, strict=True):
                weight.data.copy_(master.data)

        self.updates.insert(0, update)

    def add_optimizer(self, weights, net):
        """It is an entry, an attribute of `net`, or reached only through a wrapper or a scheduler."""
        groups = [{"params": weights[::2]}, {"params": weights[1::2], "lr": 0.02}]
        chain = [self.random.choice(OPTIMIZERS)(self.random.choice([weights, groups]), lr=0.01)]
        if self.chance(0.6):
            chain.append(self.random.choice(WRAPPERS)(chain[0], radius=self.random.choice([0, 0.05])))
        stepped = outermost = chain[-1]
        if self.chance(0.7):
            scheduled = self.random.choice([each for each in chain if isinstance(each, optim.Optimizer)])
            chain.append(self.scheduler(scheduled))
            outermost = chain[-1] if scheduled is stepped else stepped
        for part in chain:
            needed = part is outermost or part is chain[-1]
            inside = self.chance(0.2) and (self.changing or hasattr(part, "state_dict"))
            if inside:
                setattr(net, type(part).__name__.lower(), self.random.choice([part, [part]]))
            self.add(part, entry=not inside and (needed or self.chance(0.7)))
        return stepped

    def scheduler(self, optimizer):
        def stock(count):
            return [make(optimizer) for make in self.random.sample(SCHEDULERS, count)]

        if self.chance(0.2):
            scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, factor=0.5)
            self.updates.append(lambda: scheduler.step(1.0 + torch.rand(()).item()))
            return scheduler
        if self.chance(0.3):
            scheduler = lr_scheduler.SequentialLR(optimizer, stock(2), [self.random.randint(2, 6)])
        elif self.chance(0.3):
            scheduler = lr_scheduler.ChainedScheduler(stock(2))
        else:
            (scheduler,) = stock(1)
        self.updates.append(scheduler.step)
        return scheduler

    def add_average(self, net):
        if self.chance(0.5):
            rule = self.random.choice([None, swa_utils.get_ema_multi_avg_fn(0.9)])
            average = self.add(swa_utils.AveragedModel(net, multi_avg_fn=rule))
            self.updates.append(partial(average.update_parameters, net))
            return
        shadows = {name: weight.detach().clone() for name, weight in net.named_parameters()}
        average = self.add(Plain(shadows=shadows, count=0, net=self.random.choice([net, None])))

        def update():
            average.count += 1
            for name, weight in net.named_parameters():
                shadows[name].lerp_(weight.detach(), 1 / (1 + average.count))

        self.updates.append(update)

    def add_agent(self):
        agent = self.add(
            self.random.choice([Agent, RecordableAgent] + [AgentWithClosure] * self.replaceable)()
        )
        net, optimizer = self.add(agent.net, entry=False), self.add(agent.optimizer, entry=False)

        def update():
            agent.updates += 1
            optimizer.zero_grad()
            net(torch.randn(WIDTH)).square().sum().backward()
            optimizer.step()

        self.updates.append(update)

    def add_replay(self):
        draw, kind = self.add_generator(), self.random.choice([tuple, np.array])
        ring, recent, warmup = (
            torch.rand(3, 2).numpy().copy(),
            deque(maxlen=3),
            [np.full(2, n) for n in range(9)],
        )
        replay = Plain(
            ring=ring, recent=recent, warmup=warmup, position=0, last=None, total=np.zeros(()), log={}
        )
        self.add(replay)

        def update():
            replay.last = kind([draw(), draw()])
            ring[replay.position % len(ring)] = replay.last + warmup.pop()
            recent.append((ring.mean(0), torch.rand(2), draw() > 0))
            replay.total = replay.total + ring.sum(dtype=float)
            replay.log[replay.position] = draw()
            replay.position += 1

        self.updates.append(update)
