"""Times one Adafactor update of t5-small, against optax's."""

import importlib.util
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks import states
from benchmarks import timing
import trainstate
from trainstate import adafactor
from trainstate import partitioning
from trainstate.experiment import tpu


def one_matrix() -> Any:
  """Returns an abstract state with one large matrix.

  It must not fit in a TPU's vector memory, since XLA would count the copies
  into that memory as traffic.
  """
  return jax.eval_shape(
    lambda: trainstate.TrainState.create(
      adafactor.Adafactor(0.01),
      states.layers(1, lambda _: jnp.ones((6144, 10240))),
    )
  )


def rivals(ours: Any) -> dict[str, Any]:
  """Returns our abstract state, and the same with optax's Adafactor."""
  optimizer = trainstate.optimizers.OptaxWrapper(optax.adafactor(0.01))
  variables = {'params': ours.params, 'params_axes': ours.params_axes}
  theirs = jax.eval_shape(
    lambda v: trainstate.TrainState.create(optimizer, v), variables
  )
  return {'optax': theirs, 'ours': ours}


def update(partitioner: Any, state: Any) -> Any:
  axes = partitioner.get_mesh_axes(state)
  return partitioner.partition(
    lambda state, grads: state.apply_gradient(grads),
    (axes, partitioner.get_shardings(state).params),
    axes,
    donate_argnums=0,
  )


def on(devices: Any) -> Any:
  return partitioning.PjitPartitioner(min(len(devices), 2))._on(devices)


def timed(partitioner: Any, abstract: Any) -> Any:
  """Returns a function that runs one update and returns its seconds."""
  step, shardings = (
    update(partitioner, abstract),
    partitioner.get_shardings(abstract),
  )
  state = jax.device_put(states.random_like(abstract), shardings)
  grads = jax.device_put(states.random_like(abstract.params), shardings.params)

  def work() -> None:
    nonlocal state
    state = jax.block_until_ready(step(state, grads))

  return lambda: timing.seconds(work)


def traffic(partitioner: Any, state: Any) -> float:
  """Returns the bytes that a device accesses, per byte of its parameters."""
  compiled = partitioner.compile(
    update(partitioner, state), state, state.params
  )
  params = partitioner.abstract_init(lambda s: s, state).params
  own = sum(
    x.update(shape=x.sharding.shard_shape(x.shape)).size * x.dtype.itemsize
    for x in jax.tree.leaves(params)
  )
  return compiled.cost_analysis()['bytes accessed'] / own


def main() -> None:
  jax.config.update('jax_num_cpu_devices', 2)
  both = rivals(states.t5_small())
  for count in (1, 2):
    partitioner = on(jax.devices()[:count])
    times = timing.in_turn(
      {k: timed(partitioner, x) for k, x in both.items()}, 15
    )
    timing.report(
      f'Adafactor on {count} device(s): optax / ours',
      times['optax'],
      times['ours'],
      '>= 1.3',
    )
  if importlib.util.find_spec('libtpu') is None:
    print('Adafactor for TPU v5e: not compiled, since libtpu is not installed.')
    return
  devices = tpu.describe_devices('v5e:2x2')
  for name, pair in (('one matrix', rivals(one_matrix())), ('t5-small', both)):
    for count in (1, 4):
      figures = [
        f'{k} {traffic(on(devices[:count]), x):.2f}' for k, x in pair.items()
      ]
      print(
        f'Adafactor, {name}, {count} v5e chip(s): '
        f'bytes accessed / parameter bytes: {", ".join(figures)}',
        flush=True,
      )


if __name__ == '__main__':
  main()
