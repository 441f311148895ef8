"""An exponential moving average of the parameters."""

from typing import Any

from flax import struct
import jax
import jax.numpy as jnp

from trainstate import train_state
from trainstate._flax import _variables
from trainstate._tree import _static
from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate.extras import _parts
from trainstate.optimizers import _leaf_kinds


def check_decay(decay: float) -> None:
  """Raises `ValueError` if a moving average cannot have this decay."""
  if not 0 <= decay < 1:
    raise ValueError(f'`decay` must be in [0, 1), such as 0.999; got {decay}.')


def _initial_average(x: jax.Array) -> jax.Array:
  """Returns the value at which a parameter's moving average starts.

  That is a copy of the parameter, cast to float32 if its floats have fewer
  bits.
  """
  if _leaf_kinds.is_integer(x):
    return jnp.copy(x)
  is_low = _leaf_kinds.is_low_precision(x)
  return jnp.array(x, jnp.float32 if is_low else jnp.result_type(x))


class Ema(struct.PyTreeNode):
  """An exponential moving average of the parameters.

  It is kept in float32, or in a parameter's own dtype if that is more precise.
  Integer parameters are copied, not averaged. If a restore is allowed to miss
  the average, it starts from the restored parameters.

  Attributes:
    params: The average.
    decay: The weight of the past at each update.

  Examples:
    >>> import jax.numpy as jnp
    >>> from trainstate import TrainState, extras, optimizers
    >>> params = {'w': jnp.zeros(())}
    >>> state = TrainState.create(
    ...   optimizers.sgd(1.0),
    ...   {'params': params},
    ...   extras={'ema': extras.Ema.create(params, decay=0.75)},
    ... )
    >>> state = extras.apply_gradient(state, {'w': -jnp.ones(())})
    >>> float(state.extras['ema'].for_inference(state).params['w'])
    0.25
  """

  params: PyTree
  decay: float = struct.field(pytree_node=False)

  @classmethod
  def create(cls, params: PyTree, decay: float = 0.999) -> 'Ema':
    """Creates an average that starts at `params`.

    Args:
      params: The parameters. They are copied, so that both can be donated.
      decay: The weight of the past at each update.

    Returns:
      The average.

    Raises:
      ValueError: If `decay` is not in [0, 1).
    """
    check_decay(decay)
    return cls(
      jax.tree.map(_initial_average, _variables.plain_params(params)), decay
    )

  def update(self, params: PyTree) -> 'Ema':
    """Moves the average towards `params`.

    Args:
      params: The parameters after an update.

    Returns:
      The new average.

    Raises:
      ValueError: If a parameter has another shape than its average.
    """
    if _parts.is_updated(self, params):
      return self

    def moved(path: Any, mean: jax.Array, x: jax.Array) -> jax.Array:
      if jnp.shape(x) != jnp.shape(mean):
        raise ValueError(
          f'The parameter `{"/".join(_trees.names_of(path))}` has the shape '
          f'{jnp.shape(x)}, but its average has {jnp.shape(mean)}. After you '
          'resize a parameter, start a new average with `Ema.create`.'
        )
      if _leaf_kinds.is_integer(x):
        return jnp.copy(x)
      # In this form the average of a frozen parameter stays equal to it.
      return mean + (1 - self.decay) * (x.astype(mean.dtype) - mean)

    params = _trees.conform(_static.arrays(params), self.params)
    average = jax.tree.map_with_path(moved, self.params, params)
    return self.replace(params=average)

  def for_inference(
    self, state: train_state.TrainState
  ) -> train_state.InferenceState:
    """Makes an inference state with the averaged parameters.

    Args:
      state: The state that this average follows.

    Returns:
      `state.for_inference()`, with the average in place of its parameters.
    """
    params = _trees.conform(self.params, _static.arrays(state.params))
    return state.for_inference().replace_params(params)
