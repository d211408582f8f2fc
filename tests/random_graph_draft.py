"""A graph builder that draws its own choices. The steps that it takes are in random_graph_steps.py."""

import contextlib
import math

import numpy as np

from litegpu.ops import InvalidNode
from litegpu.testing import GraphBuilder

MOST_ELEMENTS = 20000
SIZES = (1, 1, 2, 3, 4, 4, 5, 6, 7, 8, 9, 12)
CHANNELS = (1, 2, 3, 4, 4, 5, 6, 8, 8, 12, 16, 20, 32, 64, 130, 288)
STEPS = []


class Misfit(Exception):
    """The step does not suit the tensors that it drew."""


def step(weight):
    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


class Draft(GraphBuilder):
    """A builder that draws its own choices, and keeps the float tensors that later steps may read."""

    steps = STEPS

    def __init__(self, seed):
        super().__init__(seed)
        self.pool = []

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def shape(self, rank):
        shape = [self.pick(SIZES if rank < 5 else SIZES[:6]) for _ in range(rank)]
        if rank == 4:
            shape[0], shape[3] = self.pick((1, 1, 2, 3)), self.pick(CHANNELS)
        return tuple(shape)

    def new_input(self, shape):
        self.pool.append(self.input(self.random(*shape)))
        return self.pool[-1]

    def tensor(self, fits=lambda tensor: True):
        """Mostly the newest one that fits, so that chains are long and branches are common."""
        options = [tensor for tensor in self.pool if fits(tensor)]
        if not options:
            raise Misfit
        return options[-1] if self.chance(0.7) else self.pick(options)

    def ranked(self, least=1, most=6):
        return self.tensor(lambda tensor: least <= tensor.rank <= most)

    def reshaped(self, x, rank):
        """`x` with its prime factors dealt to `rank` axes."""
        shape, rest, factor = [1] * rank, x.size, 2
        if not rank and rest > 1:
            raise Misfit
        while rest > 1:
            while rest % factor:
                factor += 1
            shape[self.between(0, rank - 1)] *= factor
            rest //= factor
        return self.op("RESHAPE", x, np.array(shape, np.int32))

    def image(self):
        x = self.ranked(0)
        return x if x.rank == 4 else self.reshaped(x, 4)

    def partner(self, shape):
        """A tensor of exactly this shape: an earlier one, a constant or a new input."""
        options = [tensor for tensor in self.pool if tensor.shape == tuple(shape)]
        if options and self.chance(0.7):
            return self.pick(options)
        return self.constant(self.random(*shape)) if self.chance(0.6) else self.input(self.random(*shape))

    def broadcast_partner(self, x):
        shape = x.shape
        if self.chance(0.6):
            shape = shape[self.between(0, x.rank) :]
            shape = [1 if self.chance(0.3) else self.between(1, 3) if size == 1 else size for size in shape]
        return self.partner(shape)

    def axis(self, rank):
        return self.between(-rank, rank - 1)

    def weights(self, *shape, depth):
        values = self.random(*shape) / np.float32(math.sqrt(depth))
        return self.input(values) if self.chance(0.05) else values

    def exposed(self, x):
        """Sometimes lets later steps read an intermediate of this one."""
        if self.chance(0.25):
            self.pool.append(x)
        return x

    def take_steps(self, count):
        """Returns the results that are not floats. A step that does not fit is undone."""
        others = []
        while count:
            nodes, inputs, pool = len(self._nodes), len(self._inputs), len(self.pool)
            result = None
            with contextlib.suppress(Misfit, InvalidNode):
                result = self.pick(self.steps)(self)
            made = [tensor for node in self._nodes[nodes:] for tensor in node.outputs]
            if result is not None and all(0 < t.size <= MOST_ELEMENTS and t.rank <= 6 for t in made):
                (self.pool if result.dtype == np.float32 else others).append(result)
                count -= 1
            else:
                del self._nodes[nodes:], self._inputs[inputs:], self.samples[inputs:], self.pool[pool:]
        return others


class Body(Draft):
    """A subgraph, which can have no inputs beyond its arguments."""

    def __init__(self, seed, arguments):
        super().__init__(seed)
        self.arguments = [Draft.input(self, np.zeros(tensor.shape, tensor.dtype)) for tensor in arguments]
        self.pool = [tensor for tensor in self.arguments if tensor.dtype == np.float32]

    def input(self, sample, quant=None):
        return self.constant(sample, quant)

    def result_like(self, x):
        """The argument `x`, another tensor of its shape, or something that depends on the newest tensor."""
        same = self.pick([tensor for tensor in self.pool if tensor.shape == x.shape])
        if self.chance():
            # LiteRT overwrites an argument before it has handed it on to another position.
            return self.op("MUL", same, 1.0) if same is not x and same in self.arguments else same
        last = self.pool[-1]
        return self.op("ADD", same, self.op("TANH", self.op("MEAN", last, np.arange(last.rank, dtype=np.int32))))
