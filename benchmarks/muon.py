"""Times one Muon update on 8 simulated devices, against optax's Muon.

The devices share two cores, so the time is the process's CPU time: the work of
all devices together. Bytes and memory come from the compiled program.
"""

import math
import re
import time

from flax import linen as nn
import jax
import numpy as np
import optax

from benchmarks import timing
from trainstate import TrainState
from trainstate import optimizers
from trainstate import partitioning

DEVICES, EMBED, MLP = 8, 256, 1024
MODELS = {
  'a stack of 8': {'w': (8, EMBED, MLP)},
  'a stack of 12': {'w': (12, EMBED, MLP)},
  '8 unstacked': {f'w{i}': (EMBED, MLP) for i in range(8)},
}
# The bytes that a device sends, per byte of the collective's result.
SENT = {
  'all-to-all': (DEVICES - 1) / DEVICES,
  'all-gather': (DEVICES - 1) / DEVICES,
  'all-reduce': 2 * (DEVICES - 1) / DEVICES,
  'reduce-scatter': DEVICES - 1,
  'collective-permute': 1,
}
ITERATIONS = 5


def bytes_sent(compiled) -> dict[str, float]:
  """Estimates the bytes that a device sends in each kind of collective."""
  total: dict[str, float] = {}
  for line in compiled.as_text().splitlines():
    if found := re.search(rf' = (.*?) ({"|".join(SENT)})\(', line):
      shapes = re.findall(r'f32\[([\d,]*)\]', found[1])
      size = sum(math.prod(map(int, re.findall(r'\d+', x))) for x in shapes)
      repeats = ITERATIONS if 'while/body' in line else 1
      sent = 4 * size * SENT[found[2]] * repeats
      total[found[2]] = total.get(found[2], 0) + sent
  return total


def update(optimizer, shapes, fsdp):
  """Returns a compiled update, its timer, and a getter of its parameters."""
  partitioner = partitioning.PjitPartitioner(
    mesh=jax.make_mesh((DEVICES,), ('fsdp',)),
    logical_axis_rules=[
      ('embed', 'fsdp' if fsdp else None),
      ('mlp', None),
      ('layers', None),
    ],
  )

  def make_state():
    params = {
      name: nn.Partitioned(
        jax.random.normal(jax.random.key(i), shape),
        ('layers', 'embed', 'mlp')[-len(shape) :],
      )
      for i, (name, shape) in enumerate(shapes.items())
    }
    return TrainState.create(optimizer, {'params': params})

  state, grads = (partitioner.init(make_state) for _ in range(2))
  grads, axes = grads.params, partitioner.get_mesh_axes(state)
  step = partitioner.partition(
    lambda state, grads: state.apply_gradient(grads),
    (axes, axes.params),
    axes,
    donate_argnums=0,
  )
  compiled = step.lower(state, grads).compile()

  def cpu_seconds():
    nonlocal state
    start = time.process_time()
    state = jax.block_until_ready(compiled(state, grads))
    return time.process_time() - start

  return compiled, cpu_seconds, lambda: state.params


def main():
  jax.config.update('jax_num_cpu_devices', DEVICES)
  numbers = optax.contrib.MuonDimensionNumbers(-2, -1)
  theirs = optax.contrib.muon(0.02, muon_weight_dimension_numbers=numbers)
  rivals = {
    'ours': optimizers.muon(0.02),
    'optax': optimizers.OptaxWrapper(theirs),
  }
  for fsdp in (False, True):
    for model, shapes in MODELS.items():
      runs = {name: update(x, shapes, fsdp) for name, x in rivals.items()}
      times = timing.in_turn({name: x[1] for name, x in runs.items()}, rounds=3)
      jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4),
        *(x[2]() for x in runs.values()),
      )
      timing.report(
        f'{"FSDP" if fsdp else "Replicated"}, {model}: optax / ours',
        times['optax'],
        times['ours'],
        '2' if fsdp else '4',
      )
      for name, (compiled, *_) in runs.items():
        peak = timing.allocated_bytes(compiled.memory_analysis())
        sent = {k: round(v / 2**20, 2) for k, v in bytes_sent(compiled).items()}
        print(f'  {name}: peak {peak / 2**20:.1f} MiB, MiB sent {sent}')


if __name__ == '__main__':
  main()
