"""Norms and running moments of each parameter's gradients and updates."""

from flax import struct
import jax
import jax.numpy as jnp
import optax

from trainstate._flax import _variables
from trainstate._tree import _static
from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate.extras import _ema
from trainstate.extras import _parts


class Statistics(struct.PyTreeNode):
  """Scalars that describe each parameter's training.

  A parameter without a gradient counts as having a gradient of zero. The real
  and imaginary parts of a complex one count as separate elements.

  Attributes:
    count: The number of updates seen.
    values: For each parameter, the latest `param_norm`, `grad_norm`,
      `update_norm` and `update_ratio` (the update's norm over the parameter's),
      and the running `grad_mean`, `grad_variance`, `update_mean` and
      `update_variance` of its elements.
    decay: The weight of the past in the running values.
  """

  count: jax.Array
  values: PyTree
  decay: float = struct.field(pytree_node=False)

  @classmethod
  def create(cls, params: PyTree, decay: float = 0.99) -> 'Statistics':
    """Creates statistics for `params`, with every value at zero.

    Args:
      params: The parameters.
      decay: The weight of the past in the running values.

    Returns:
      The statistics.

    Raises:
      ValueError: If `decay` is not in [0, 1).
    """
    _ema.check_decay(decay)
    names = ['param_norm', 'update_ratio'] + [
      f'{what}_{measure}'
      for what in ('grad', 'update')
      for measure in ('norm', 'mean', 'variance')
    ]
    values = jax.tree.map(
      lambda _: {name: jnp.zeros((), jnp.float32) for name in names},
      _variables.plain_params(params),
    )
    return cls(jnp.zeros((), jnp.int32), values, decay)

  def update(
    self, params: PyTree, new_params: PyTree, grads: PyTree
  ) -> 'Statistics':
    """Adds one update of the parameters to the statistics.

    Args:
      params: The parameters before it.
      new_params: The parameters after it.
      grads: The gradients, in any form that `apply_gradient` takes.

    Returns:
      The new statistics.

    Raises:
      ValueError: If a gradient belongs to no parameter.
    """
    if _parts.is_updated(self, new_params):
      return self
    params, count = _static.arrays(params), self.count + 1
    # The weight of the newest step in a bias-corrected moving average.
    weight = (1 - self.decay) / (1 - self.decay ** count.astype(jnp.float32))
    old_values = _trees.flatten(self.values)
    new_leaves, gradients = _trees.flatten(new_params), _by_path(grads, params)

    def describe(names: _trees.Names, param: jax.Array) -> dict[str, jax.Array]:
      old, new = _real(param), _real(new_leaves[names])
      grad = _real(gradients.get(names, 0.0))
      result = {'param_norm': _norm(old)}
      for what, x in (('grad', grad), ('update', new - old)):
        mean = old_values[(*names, f'{what}_mean')]
        variance = old_values[(*names, f'{what}_variance')]
        shift = x.mean() - mean
        result[f'{what}_norm'] = _norm(x)
        result[f'{what}_mean'] = mean + weight * shift
        result[f'{what}_variance'] = (1 - weight) * (
          variance + weight * shift**2
        ) + weight * x.var()
      norm = result['param_norm']
      ratio = jnp.where(norm > 0, result['update_norm'] / norm, 0.0)
      result['update_ratio'] = ratio
      return {name: x.astype(jnp.float32) for name, x in result.items()}

    values = _trees.map_with_names(describe, params)
    return self.replace(count=count, values=_trees.conform(values, self.values))


def _norm(x: jax.Array) -> jax.Array:
  return jnp.sqrt(jnp.sum(x * x))


def _real(x: jax.typing.ArrayLike) -> jax.Array:
  """Converts an array to real floats of at least 32 bits, for statistics.

  A complex array becomes its real and imaginary parts, stacked.
  """
  if _trees.is_key(x) or jnp.result_type(x) == jax.dtypes.float0:
    return jnp.zeros((), jnp.float32)  # These hold no numbers.
  if jnp.iscomplexobj(x):
    x = jnp.stack([jnp.real(x), jnp.imag(x)])
  # A small update of a float64 parameter would vanish in float32.
  double = jnp.result_type(x) == jnp.float64
  return jnp.asarray(x, jnp.float64 if double else jnp.float32)


def _by_path(grads: PyTree, params: PyTree) -> dict[_trees.Names, jax.Array]:
  """Returns the given gradients, keyed by the path of their parameter.

  It accepts every form that `apply_gradient` does, and raises `ValueError` if a
  gradient belongs to no parameter.
  """
  grads = _variables.plain_params(grads)
  if isinstance(params, optax.LookaheadParams):
    grads = optax.LookaheadParams(getattr(grads, 'fast', grads), None)
  found, known = _trees.flatten(grads), _trees.flatten(params)
  if unknown := ['/'.join(names) for names in found if names not in known]:
    raise ValueError(
      f'These gradients belong to no parameter: {_trees.listing(unknown)}. '
      'Differentiate with respect to `state.params`.'
    )
  return found
