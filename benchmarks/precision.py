"""Measures the peak memory and CPU time of AdamW's update in each precision."""

from collections.abc import Callable
import functools
import importlib.util

import jax
import jax.numpy as jnp
import optax

from benchmarks import states
from benchmarks import timing
import trainstate
from trainstate import optimizers
from trainstate._tree._types import PyTree
from trainstate.experiment import tpu

# The parameters' dtype, and the options of `low_precision`.
FORMS = {
  'bfloat16, bfloat16 slots': (jnp.bfloat16, dict(slots='bfloat16')),
  'bfloat16, int8 slots': (jnp.bfloat16, dict(slots='int8')),
  'master weights, int8 slots': (
    jnp.bfloat16,
    dict(slots='int8', master_weights=True),
  ),
}


def transformer(
  width: int, layers: int, vocab: int, stacked: bool, dtype: jnp.dtype
) -> PyTree:
  """Returns the abstract parameters of a Llama."""
  mlp = width * 11 // 4
  layer = {
    **dict.fromkeys(('q', 'k', 'v', 'o'), (width, width)),
    **dict.fromkeys(('gate', 'up'), (width, mlp)),
    **dict.fromkeys(('attention_norm', 'mlp_norm'), (width,)),
    'down': (mlp, width),
  }
  shapes = {'embedding': (vocab, width), 'head': (width, vocab)}
  for name, shape in layer.items():
    if stacked:
      shapes[name] = (layers, *shape)
    else:
      shapes.update({f'{name}_{i}': shape for i in range(layers)})
  return {k: jax.ShapeDtypeStruct(shape, dtype) for k, shape in shapes.items()}


def make_state(options: dict | None, params: PyTree) -> PyTree:
  optimizer = optimizers.adamw(1e-3)
  if options is not None:
    optimizer = optimizers.low_precision(optimizer, **options)
  return trainstate.TrainState.create(optimizer, {'params': params})


@functools.partial(jax.jit, donate_argnums=0)
def update(state: PyTree, grads: PyTree) -> PyTree:
  return state.apply_gradient(grads)


def peak_bytes(device: jax.Device, options: dict | None, params: PyTree) -> int:
  """Returns the bytes that XLA allocates for an update, less the gradients."""
  sharding = jax.sharding.SingleDeviceSharding(device)
  state = jax.eval_shape(functools.partial(make_state, options), params)
  state = jax.tree.map(lambda x: x.update(sharding=sharding), state)
  memory = update.lower(state, state.params).compile().memory_analysis()
  # On CPU the peak leaves out temporaries. On TPU they are only in the peak.
  buffers = timing.allocated_bytes(memory)
  grads = sum(x.size * x.dtype.itemsize for x in params.values())
  return max(buffers, memory.peak_memory_in_bytes) - grads


def report_memory(name: str, device: jax.Device, stacked: bool = True) -> None:
  billion = functools.partial(transformer, 2048, 17, 32000, stacked)
  full = peak_bytes(device, None, billion(jnp.float32))
  for form, (dtype, options) in FORMS.items():
    peak = peak_bytes(device, options, billion(dtype))
    print(
      f'Peak for 1B on {name}, {form}: {peak / 1e9:.2f} GB, '
      f"{peak / full:.1%} of float32's {full / 1e9:.2f} GB",
      flush=True,
    )


def timed(step: Callable, state: PyTree, grads: PyTree) -> Callable[[], float]:
  def work() -> None:
    nonlocal state
    state = jax.block_until_ready(step(state, grads))

  return lambda: timing.seconds(work)


def report_times() -> None:
  small = functools.partial(transformer, 512, 4, 8000, False)
  tx = optax.adamw(1e-3)

  @functools.partial(jax.jit, donate_argnums=0)
  def plain(state: PyTree, grads: PyTree) -> PyTree:
    updates, slots = tx.update(grads, state[1], state[0])
    return optax.apply_updates(state[0], updates), slots

  def arrays(dtype: jnp.dtype) -> PyTree:
    return jax.device_put(states.random_like(small(dtype)))

  params = arrays(jnp.float32)
  rivals = {'optax': timed(plain, (params, tx.init(params)), arrays('float32'))}
  for form, (dtype, options) in FORMS.items():
    state = make_state(options, arrays(dtype))
    rivals[form] = timed(update, state, arrays(dtype))
  times = timing.in_turn(rivals, 9)
  for form in FORMS:
    timing.report(
      f'{form} / optax in float32', times[form], times['optax'], 'none'
    )


def main() -> None:
  report_times()
  report_memory('CPU', jax.devices('cpu')[0])
  if importlib.util.find_spec('libtpu') is None:
    print('Peak on TPU v5e: not compiled, since libtpu is not installed.')
    return
  chip = tpu.describe_devices('v5e:2x2')[0]
  report_memory('TPU v5e', chip)
  report_memory('TPU v5e, unrolled layers', chip, stacked=False)


if __name__ == '__main__':
  main()
