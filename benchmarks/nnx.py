"""Times a training step of NNX models with 385 tiny parameters."""

import functools
from typing import Any

from flax import nnx
import jax
import jax.numpy as jnp
import optax

from benchmarks import dispatch
from benchmarks import timing
import trainstate


class Block(nnx.Module):
  def __init__(self, count: int):
    for i in range(count):
      setattr(self, f'w{i}', nnx.Param(jnp.ones((2, 2))))


def blocks() -> nnx.Module:
  """Returns 32 modules with 12 parameters each, and one with just one."""
  return nnx.List([*(Block(12) for _ in range(32)), Block(1)])


def linears() -> nnx.Module:
  """Returns 192 layers with a kernel and a bias, and one with only a kernel."""
  rngs = nnx.Rngs(0)
  return nnx.Sequential(
    *(nnx.Linear(2, 2, use_bias=i > 0, rngs=rngs) for i in range(193))
  )


def loss(model: nnx.Module) -> jax.Array:
  return sum(jnp.sum(x * x) for x in jax.tree.leaves(model))


def module_step(state: Any) -> Any:
  model = state.to_module()
  return state.apply_gradient(nnx.grad(loss)(model), flax_mutables=model)


def state_step(graph: Any, like: Any, state: Any) -> Any:
  model = nnx.merge(graph, state.to_nnx(like))
  return state.apply_gradient(nnx.grad(loss)(model))


def flax_step(pair: Any) -> Any:
  model, optimizer = pair
  optimizer.update(model, nnx.grad(loss)(model))
  return pair


def compare(label: str, model: nnx.Module) -> None:
  jit = functools.partial(jax.jit, donate_argnums=0)
  create = functools.partial(
    trainstate.TrainState.create, trainstate.optimizers.adam(1e-3)
  )
  pair = model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)

  @functools.partial(nnx.jit, donate_argnums=0)
  def update_in_place(pair: Any) -> None:
    flax_step(pair)

  def nnx_step(pair: Any) -> Any:
    update_in_place(pair)
    return pair

  by_state = jit(functools.partial(state_step, *nnx.split(model)))
  times = timing.in_turn(
    {
      'to_module': dispatch.caller(jit(module_step), create(model)),
      'nnx.jit': dispatch.caller(nnx_step, pair),
      'jax.jit': dispatch.caller(jit(flax_step), pair),
      'to_nnx': dispatch.caller(by_state, create(nnx.state(model))),
    },
    rounds=21,
  )
  for name, target in [('nnx.jit', 8), ('jax.jit', 3), ('to_nnx', 1)]:
    timing.report(
      f'NNX step, {label}: {name} / to_module',
      times[name],
      times['to_module'],
      f'>= {target}',
    )


def main() -> None:
  compare('193 Linears', linears())
  compare('33 blocks', blocks())


if __name__ == '__main__':
  main()
