"""Decides, on the device, which training steps to skip."""

import operator

from flax import struct
import jax
import jax.numpy as jnp

# The standard deviation of fewer values is too unreliable to detect spikes.
_MIN_HISTORY = 16


class Guard(struct.PyTreeNode):
  """Makes `extras.apply_gradient` skip bad steps, and notices divergence.

  A step is skipped if its loss or its gradient norm is not finite, or if either
  is a spike: more than `sigmas` standard deviations above its mean over the
  last `window` steps that were applied. The test for spikes starts after 16
  steps. Spikes that do not stop are a change of level, such as a new mixture of
  data, so the step after `patience` of them is applied. A step that is not
  finite is never applied.

  With a loss scale, an overflow is routine and is not counted, unless the loss
  is not finite either, or the state's loss scale has fallen to 1.

  Attributes:
    skipped: The number of steps that were skipped.
    streak: The number of steps in a row that were skipped, up to the last one.
    diverged: Whether the last `patience` steps were all not finite.
    offset: The number of steps that `CheckpointManager.roll_back` has undone.
      Add it to the step to choose the batch.
    rollbacks: The number of rollbacks.
    recent: The guard's record of recent steps, whose layout is private.
    sigmas: See `create`.
    patience: See `create`.

  Examples:
    >>> import jax.numpy as jnp
    >>> from trainstate import TrainState, extras, optimizers
    >>> state = TrainState.create(
    ...   optimizers.sgd(1.0),
    ...   {'params': {'w': jnp.zeros(())}},
    ...   extras={'guard': extras.Guard.create()},
    ... )
    >>> state = extras.apply_gradient(state, {'w': jnp.ones(())}, value=jnp.nan)
    >>> int(state.extras['guard'].skipped), float(state.params['w'])
    (1, 0.0)
  """

  skipped: jax.Array
  streak: jax.Array
  diverged: jax.Array
  offset: jax.Array
  rollbacks: jax.Array
  recent: dict[str, jax.Array]
  sigmas: float = struct.field(pytree_node=False)
  patience: int = struct.field(pytree_node=False)

  @classmethod
  def create(
    cls, window: int = 128, sigmas: float = 6.0, patience: int = 16
  ) -> 'Guard':
    """Creates a guard that has seen no step.

    Args:
      window: The number of steps from which the mean and the standard deviation
        are taken.
      sigmas: How many standard deviations above the mean a spike begins. With
        `math.inf`, only the steps that are not finite are skipped.
      patience: The number of spikes in a row after which their level is
        accepted, and of steps that are not finite after which a run has
        diverged.

    Returns:
      The guard.

    Raises:
      ValueError: If an argument is out of its range.
    """
    for name, count, least in ('window', window, 2), ('patience', patience, 1):
      if not hasattr(count, '__index__') or count < least:
        raise ValueError(
          f'`{name}` must be an integer of at least {least}; got {count!r}.'
        )
    if not sigmas > 0:
      raise ValueError(f'`sigmas` must be above 0, such as 6; got {sigmas}.')
    # In each pair, the first entry is for the loss and the second for the norm.
    recent = {
      'history': jnp.zeros((2, window), jnp.float32),  # The newest is last.
      'filled': jnp.zeros(2, jnp.int32),
      'peak': jnp.zeros(2, jnp.float32),  # Of the spikes that `spikes` counts.
      'spikes': jnp.zeros((), jnp.int32),
      'non_finite': jnp.zeros((), jnp.int32),
    }
    return cls(
      skipped=jnp.zeros((), jnp.int32),
      streak=jnp.zeros((), jnp.int32),
      diverged=jnp.zeros((), bool),
      offset=jnp.zeros((), jnp.int32),
      rollbacks=jnp.zeros((), jnp.int32),
      recent=recent,
      sigmas=float(sigmas),
      patience=operator.index(patience),
    )


@jax.jit
def judge(
  guard: Guard,
  loss: jax.Array | None,
  norm: jax.Array,
  finite: bool | jax.Array,
  routine: bool | jax.Array,
) -> tuple[jax.Array, Guard]:
  """Returns whether to apply a step, and the guard after that step.

  Args:
    guard: The guard before the step.
    loss: The step's loss, if the caller gave it.
    norm: The global norm of its gradients.
    finite: False if a loss scale has found an overflow.
    routine: Whether the step is an overflow that a lower loss scale may
      prevent. Such a step is not applied, but does not count as skipped.
  """
  recent, given = guard.recent, jnp.array([loss is not None, True])
  now = jnp.array([0.0 if loss is None else loss, norm], jnp.float32)
  finite = finite & jnp.isfinite(now).all()
  routine = routine & jnp.isfinite(now[0])
  is_spike = (given & _exceeds(now, recent, guard.sigmas)).any()
  new_level = finite & is_spike & (recent['spikes'] >= guard.patience)
  skipped_spike = finite & is_spike & ~new_level
  applied = finite & ~skipped_spike

  # Just above the threshold, some steps of a new level pass by chance. Only a
  # step well below it shows that the spikes are over.
  is_high = (given & _exceeds(now, recent, guard.sigmas / 2)).any()
  over = new_level | (applied & ~is_high)
  peak = jnp.where(recent['spikes'] > 0, jnp.maximum(recent['peak'], now), now)
  history, filled = _appended(recent, now, given & applied)
  # To accept a new level, fill half the window with the highest spike. That
  # raises the threshold at once, and values far above it are still skipped.
  window = history.shape[1]
  raised = (given & new_level)[:, None] & (jnp.arange(window) < window // 2)
  non_finite = jnp.where(finite, 0, recent['non_finite'] + ~routine)
  return applied, guard.replace(
    skipped=guard.skipped + (~applied & ~routine),
    streak=jnp.where(
      applied, 0, guard.streak + (~routine | (guard.streak > 0))
    ),
    diverged=non_finite >= guard.patience,
    recent={
      'history': jnp.where(raised, peak[:, None], history),
      'filled': jnp.where(given & new_level, window, filled),
      'peak': jnp.where(skipped_spike, peak, recent['peak']),
      'spikes': jnp.where(over, 0, recent['spikes'] + skipped_spike),
      'non_finite': non_finite,
    },
  )


def _exceeds(
  now: jax.Array, recent: dict[str, jax.Array], sigmas: float
) -> jax.Array:
  """Returns two flags: whether the loss and the gradient norm are spikes.

  A spike is more than `sigmas` standard deviations above the mean of the recent
  steps. While there are too few of those, nothing is a spike.
  """
  history, filled = recent['history'], recent['filled']
  window = history.shape[1]
  known = jnp.arange(window) >= window - filled[:, None]
  count = jnp.maximum(filled, 1).astype(jnp.float32)
  mean = jnp.where(known, history, 0).sum(1) / count
  squares = jnp.where(known, history - mean[:, None], 0) ** 2
  deviation = jnp.sqrt(squares.sum(1) / count)
  ready = filled >= min(window, _MIN_HISTORY)
  return ready & (now - mean > sigmas * deviation)


def _appended(
  recent: dict[str, jax.Array], now: jax.Array, wanted: jax.Array
) -> tuple[jax.Array, jax.Array]:
  """Appends this step's loss and gradient norm to the guard's two histories.

  `wanted` has a flag for each of the two. Returns the new histories, and the
  number of valid entries in each.
  """
  history = recent['history']
  shifted = jnp.concatenate([history[:, 1:], now[:, None]], axis=1)
  filled = jnp.minimum(recent['filled'] + wanted, history.shape[1])
  return jnp.where(wanted[:, None], shifted, history), filled
