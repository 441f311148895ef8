"""Draws the description of a training run, and builds its optimizers."""

import dataclasses
import random
import re

import jax
import numpy as np
import optax

from tests import optax_catalogue
from tests import own_optimizers
from tests import support

STEPS = 6
RATE = 0.01
#: The shape and the axis names of each parameter. Only the first is large
#: enough for `low_precision` to store its slots in fewer bits.
PARAMS = {
  'body/kernel': ((64, 72), ('embed', 'mlp')),
  'body/bias': ((72,), ('mlp',)),
  'head/kernel': ((8, 16), ('mlp', 'embed')),
}
DTYPES = {
  'float32': ('float32', 'float32', 'float32'),
  'bfloat16': ('bfloat16', 'bfloat16', 'bfloat16'),
  'mixed': ('bfloat16', 'float32', 'float32'),
}

# Older releases of JAX cannot offload on several CPU devices.
_CAN_OFFLOAD = jax.__version_info__ >= (0, 10)
# These need the loss as a function, or a gradient for each example.
_OTHER_STEPS = ('lbfgs', 'lbfgs_line_search', 'sophia', 'dpsgd')
# The manual lists these as optimizers that `low_precision` may refuse.
_NOT_IN_LOW_PRECISION = [
  'acprop',
  'ademamix',
  'dog',
  'dowg',
  'mechanize',
  'prodigy',
  'rprop',
  'simplified_ademamix',
]
#: These apply an update at every second step, without any further wrapper.
PERIODIC = ('multi_steps', 'nested_wrappers', 'sam')
_NAMES = sorted(optax_catalogue.OPTIMIZERS.keys() - {*_OTHER_STEPS})
#: These are drawn more often. `trainstate.optimizers` has factories for them.
COMMON = ('adam', 'adamw', 'muon')


@dataclasses.dataclass(frozen=True)
class Member:
  """An optax optimizer with its wrappers, from the innermost outwards."""

  pattern: str
  name: str
  mask: str | None
  schedule_free: bool
  clip: bool
  accumulation: str | None
  if_finite: bool

  @property
  def paths(self):
    return [path for path in PARAMS if re.fullmatch(self.pattern, path)]

  @property
  def is_wrapped(self):
    wrappers = self.mask, self.schedule_free, self.clip, self.accumulation
    return any(wrappers) or self.if_finite

  @property
  def period(self):
    """The number of gradients that go into one update."""
    return (2 if self.name in PERIODIC else 1) * (2 if self.accumulation else 1)

  def transformation(self, mask_of=lambda tree: tree):
    """Builds it. `mask_of` puts a mask into the model's own containers."""
    tx = optax_catalogue.OPTIMIZERS[self.name]()
    if self.mask == 'function':
      tx = _masked(tx, lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree))
    elif self.mask == 'tree':
      mask = support.nested({path: 'kernel' in path for path in self.paths})
      tx = _masked(tx, mask_of(mask))
    if self.schedule_free:
      tx = optax.contrib.schedule_free(tx, RATE)
    if self.clip:
      tx = optax.chain(optax.clip_by_global_norm(1.0), tx)
    if self.accumulation == 'MultiSteps':
      tx = optax.MultiSteps(tx, 2)
    elif self.accumulation:
      tx = own_optimizers.accumulating(tx, 2, self.accumulation)
    return optax.apply_if_finite(tx, 3) if self.if_finite else tx


def _masked(tx, mask):
  """Gives `tx` the masked parameters. The rest move by a scaled gradient."""
  return optax.chain(optax.masked(tx, mask), optax.scale(0.5))


@dataclasses.dataclass(frozen=True)
class Layout:
  """Where a run places its state."""

  placed_by: str | None = None  # `set_mesh`, `partitioner`, or one device.
  mesh: tuple[int, int] = (1, 1)
  explicit: bool = False
  zero: bool = False
  offload: bool = False


@dataclasses.dataclass(frozen=True)
class Case:
  """Everything that decides a run. The seed also decides its data."""

  seed: int
  members: tuple[Member, ...]
  joined_by: str | None  # `wrt`, `MultiOptimizer`, or nothing for one member.
  joint_clip: bool
  low_precision: dict | None
  model: str
  container: str | None
  dtypes: str
  extras: tuple[str, ...]
  bad_steps: tuple[int, ...]  # Their batches are NaN, and have to be skipped.
  layout: Layout
  last_layout: Layout  # The run goes on here after its last interruption.
  interruptions: dict[int, str]  # How it resumes, by the steps taken so far.

  def initial_params(self):
    rng = np.random.default_rng([self.seed, STEPS])
    return {
      path: rng.normal(0, 0.05, shape).astype(jax.numpy.dtype(dtype))
      for (path, (shape, _)), dtype in zip(PARAMS.items(), DTYPES[self.dtypes])
    }

  def batch(self, step):
    """Returns the gradient of each parameter at a step, and a `value`."""
    rng = np.random.default_rng([self.seed, step])
    scale = np.nan if step in self.bad_steps else 0.1
    grads = {
      path: (scale * rng.normal(0.5, 1, shape)).astype('float32')
      for path, (shape, _) in PARAMS.items()
    }
    return {**grads, 'value': np.float32(scale * rng.uniform(5, 10))}


def draw(seed, attempt=0):
  """Returns the case of a seed. Each attempt gives another one."""
  rng = random.Random(f'{seed} {attempt}')
  low_precision = None
  if rng.random() < 0.3:
    low_precision = {
      'slots': rng.choice([None, 'bfloat16', 'int8', 'int8']),
      'master_weights': rng.random() < 0.4,
    }
  joined_by, patterns = rng.choice(
    [
      *[(None, ['.*'])] * 4,
      ('wrt', ['body/.*']),
      ('MultiOptimizer', ['.*/kernel']),
      ('MultiOptimizer', ['head/.*', 'body/.*']),
      ('MultiOptimizer', ['body/kernel', 'head/kernel']),
    ]
  )
  odds = {'ema': 0.4, 'statistics': 0.25, 'guard': 0.3, 'finite': 0.1}
  extras = tuple(name for name, odd in odds.items() if rng.random() < odd)
  skips = 'guard' in extras or 'finite' in extras
  layout = _layout(rng)
  stops = sorted(rng.sample(range(STEPS), rng.choice([1, 1, 2])))
  ways = ['restore_or_init', 'restore_or_init', 'restore', 'state_dict']
  interruptions = {stop: rng.choice(ways) for stop in stops}
  moves = interruptions[stops[-1]] != 'state_dict' and rng.random() < 0.2
  return Case(
    seed=seed,
    members=tuple(_member(rng, x, low_precision) for x in patterns),
    joined_by=joined_by,
    joint_clip=joined_by == 'MultiOptimizer' and rng.random() < 0.3,
    low_precision=low_precision,
    model=rng.choice(['dict', 'linen', 'nnx']),
    container=rng.choice([None, None, 'tuple', 'dataclass', 'dict']),
    dtypes=rng.choice([*DTYPES, *([] if low_precision else ['float32'] * 3)]),
    extras=extras,
    bad_steps=tuple(rng.sample(range(STEPS), rng.randrange(3) * skips)),
    layout=layout,
    last_layout=_layout(rng) if moves else layout,
    interruptions=interruptions,
  )


def _member(rng, pattern, low_precision):
  refused = _NOT_IN_LOW_PRECISION if low_precision else ()
  names = [name for name in _NAMES if name not in refused]
  name = rng.choice(COMMON if rng.random() < 0.2 else names)
  # A mask or an average around these would move the weights at every step.
  wrappable = name not in PERIODIC and 'schedule_free' not in name
  styles = ['MultiSteps'] * 6 + list(own_optimizers.STYLES)
  masks = wrappable and rng.random() < 0.25
  return Member(
    pattern=pattern,
    name=name,
    mask=rng.choice(['function', 'tree']) if masks else None,
    schedule_free=wrappable and rng.random() < 0.15,
    clip=rng.random() < 0.15,
    accumulation=rng.choice(styles) if rng.random() < 0.3 else None,
    if_finite=rng.random() < 0.1,
  )


def _layout(rng):
  placed_by = rng.choice([None, None, 'set_mesh', 'partitioner'])
  if placed_by is None:
    return Layout()
  return Layout(
    placed_by,
    mesh=rng.choice([(2, 2), (2, 2), (1, 2), (4, 2)]),
    explicit=rng.random() < 0.4,
    zero=placed_by == 'partitioner' and rng.random() < 0.5,
    offload=placed_by == 'partitioner' and rng.random() < 0.2 and _CAN_OFFLOAD,
  )
