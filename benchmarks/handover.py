"""Times moving a Llama from a trainer's layout to a sampler's, and back.

The trainer has float32 layers that are stacked, and sharded over both axes of
the mesh. The sampler has one bfloat16 tensor for each matrix, in PyTorch's
layout, sharded over the tensor axis.
"""

from collections.abc import Callable
import functools
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from benchmarks import weights
from trainstate import checkpoints

LAYERS, VOCABULARY = 4, 8000
WIDTH, KEYS, GROUP, HEAD = (
  weights.WIDTH,
  weights.KEYS,
  weights.GROUP,
  weights.HEAD,
)
TABLE = weights.TABLE

Arrays = dict[str, jax.Array]


def make_params(mesh: jax.sharding.Mesh) -> Arrays:
  rng, params = np.random.default_rng(0), {}
  for name, (shape, axes) in weights.LEAVES.items():
    shape = (VOCABULARY if name == 'embed' else LAYERS, *shape[1:])
    sharding = jax.NamedSharding(mesh, jax.P(*axes))
    params[name] = jax.device_put(rng.random(shape, np.float32), sharding)
  return params


def sampler_spec(name: str) -> jax.P:
  if name.endswith('norm'):
    return jax.P()
  return (
    jax.P(None, 'tensor') if name.endswith(('.o', '.down')) else jax.P('tensor')
  )


def to_stored_by_hand(params: Arrays) -> Arrays:
  p = {name: x.astype(jnp.bfloat16) for name, x in params.items()}
  tensors = {'embed': p['embed']}
  for n in range(LAYERS):
    layer = {
      'norm': p['norm'][n],
      'mlp_norm': p['mlp_norm'][n],
      'q': p['q'][n].reshape(WIDTH, -1).T,
      'k': p['kv'][n, :, 0].reshape(WIDTH, -1).T,
      'v': p['kv'][n, :, 1].reshape(WIDTH, -1).T,
      'o': p['o'][n].reshape(-1, WIDTH).T,
      'gate': p['up'][n, :, 0].T,
      'up': p['up'][n, :, 1].T,
      'down': p['down'][n].T,
    }
    tensors |= {f'{n}.{name}': x for name, x in layer.items()}
  return tensors


def from_stored_by_hand(tensors: Arrays) -> Arrays:
  def stack(name: str) -> jax.Array:
    return jnp.stack([tensors[f'{n}.{name}'].T for n in range(LAYERS)])

  kv = jnp.stack([stack('k'), stack('v')], 2)
  params = {
    'embed': tensors['embed'],
    'norm': stack('norm'),
    'mlp_norm': stack('mlp_norm'),
    'q': stack('q').reshape(LAYERS, WIDTH, KEYS, GROUP, HEAD),
    'kv': kv.reshape(LAYERS, WIDTH, 2, KEYS, HEAD),
    'o': stack('o').reshape(LAYERS, KEYS, GROUP, HEAD, WIDTH),
    'up': jnp.stack([stack('gate'), stack('up')], 2),
    'down': stack('down'),
  }
  return {name: x.astype(jnp.float32) for name, x in params.items()}


def compare(label: str, rivals: dict[str, Callable[[], Any]]) -> None:
  """Checks that the rivals agree, and times the first beside the others."""
  ours, *others = rivals
  expected = jax.device_get(rivals[ours]())
  for name in others:
    jax.tree.map(np.testing.assert_array_equal, rivals[name](), expected)
  clocks = {
    name: lambda f=f: timing.seconds(lambda: jax.block_until_ready(f()))
    for name, f in rivals.items()
  }
  times = timing.in_turn(clocks, rounds=7)
  for name in others:
    target = '<= 1.2' if name == 'by hand' else ''
    timing.report(f'{label}: {ours} / {name}', times[ours], times[name], target)


def measure(axis_type: jax.sharding.AxisType, folder: str) -> None:
  mesh = jax.make_mesh((2, 2), ('fsdp', 'tensor'), axis_types=(axis_type,) * 2)
  params = make_params(mesh)
  to_stored = functools.partial(TABLE.to_stored, dtype='bfloat16')
  from_stored = functools.partial(TABLE.from_stored, cast=True)
  trainer = {name: x.sharding for name, x in params.items()}
  sampler = {
    name: jax.NamedSharding(mesh, sampler_spec(name))
    for name in jax.eval_shape(to_stored, params)
  }
  send, send_by_hand = (
    jax.jit(f, out_shardings=sampler) for f in (to_stored, to_stored_by_hand)
  )
  take, take_by_hand = (
    jax.jit(f, out_shardings=trainer)
    for f in (from_stored, from_stored_by_hand)
  )
  tensors = send(params)

  def export_and_load() -> Arrays:
    checkpoints.export(
      params, folder, weight_map=TABLE, dtype='bfloat16', overwrite=True
    )
    return checkpoints.restore(folder, tensors).state

  def restore() -> Arrays:
    return checkpoints.restore(
      folder, params, weight_map=TABLE, cast=True
    ).state

  compare(
    axis_type.name,
    {
      'to_stored': lambda: send(params),
      'by hand': lambda: send_by_hand(params),
      'export and restore': export_and_load,
    },
  )
  compare(
    axis_type.name,
    {
      'from_stored': lambda: take(tensors, params),
      'by hand': lambda: take_by_hand(tensors),
      'restore': restore,
    },
  )


def main() -> None:
  jax.config.update('jax_num_cpu_devices', 4)
  for axis_type in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
    with tempfile.TemporaryDirectory() as folder:
      measure(axis_type, folder)


if __name__ == '__main__':
  main()
