"""Times passing a state of 385 tiny parameters to a jitted function."""

import functools
from typing import Any

from flax import core
from flax import linen as nn
from flax.training import train_state as flax_state
import jax
import jax.numpy as jnp
import optax

from benchmarks import states
from benchmarks import timing
import trainstate

CALLS = 10


def caller(step: Any, start: Any) -> Any:
  """Returns a function that measures the seconds per call of `step`."""

  def measure() -> float:
    # Use new buffers each time, since their addresses affect the time.
    state = step(jax.device_put(start, may_alias=False))

    def calls() -> None:
      nonlocal state
      for _ in range(CALLS):
        state = step(state)
      jax.block_until_ready(state)

    return timing.seconds(calls) / CALLS

  return measure


def our_step(state: Any) -> Any:
  return state.apply_gradient(state.params)


def flax_step(state: Any) -> Any:
  return state.apply_gradients(grads=state.params)


def main() -> None:
  jit = functools.partial(jax.jit, donate_argnums=0)
  for container in (dict, core.freeze):

    def variables(container: Any = container) -> Any:
      return container(states.layers(385, lambda _: jnp.ones((2, 2))))

    def ours() -> Any:
      return trainstate.TrainState.create(
        trainstate.optimizers.adam(1e-3), variables()
      )

    # Flax gets the easier job: its parameters carry no axis names.
    theirs = flax_state.TrainState.create(
      apply_fn=None, params=nn.unbox(variables())['params'], tx=optax.adam(1e-3)
    )
    partitioner = trainstate.partitioning.PjitPartitioner(1)
    axes = partitioner.get_mesh_axes(ours())
    partitioned = partitioner.partition(
      our_step, (axes,), axes, donate_argnums=0
    )
    times = timing.in_turn(
      {
        'flax': caller(jit(flax_step), theirs),
        'jit': caller(jit(our_step), ours()),
        'partition': caller(
          partitioned, partitioner.move_params_to_devices(ours(), axes)
        ),
      },
      rounds=101,
    )
    kind = type(container({})).__name__
    for name in ('jit', 'partition'):
      timing.report(
        f'call, {kind}: Flax / ours by {name}',
        times['flax'],
        times[name],
        '>= 1',
      )


if __name__ == '__main__':
  main()
