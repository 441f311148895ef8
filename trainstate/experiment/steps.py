"""An experiment's state, and its training and evaluation steps."""

from collections.abc import Callable, Mapping
import functools
from typing import Any

from clu import metrics
import jax
import jax.numpy as jnp
import optax

from trainstate import extras
from trainstate import optimizers
from trainstate import train_state
from trainstate._tree._types import PyTree
from trainstate.experiment import config
from trainstate.experiment import t5

State = train_state.FlaxOptimTrainState
Batch = Mapping[str, jax.Array]


def make_state(experiment: config.Experiment) -> State:
  """Creates the experiment's state at step 0.

  Args:
    experiment: The settings.

  Returns:
    The state, with random parameters and the extras that are switched on.
  """
  init_key, step_key = jax.random.split(jax.random.key(experiment.seed))
  batch = experiment.task.pack([((), ())])
  variables = t5.T5(experiment.model).init(init_key, batch)
  optimizer = experiment.optimizer
  if experiment.param_dtype != 'float32' or experiment.slots:
    variables = optax.tree.cast(variables, experiment.param_dtype)
    optimizer = optimizers.low_precision(
      optimizer,
      slots=experiment.slots,
      master_weights=experiment.master_weights,
    )
  state = train_state.TrainState.create(optimizer, variables)
  more: dict[str, Any] = {'rng': step_key}
  if experiment.ema_decay is not None:
    more['ema'] = extras.Ema.create(state.params, experiment.ema_decay)
  if experiment.loss_scale:
    more['loss_scale'] = extras.loss_scale()
  if experiment.statistics:
    more['statistics'] = extras.Statistics.create(state.params)
  if experiment.guard:
    more['guard'] = extras.Guard.create(
      sigmas=experiment.guard_sigmas, patience=experiment.guard_patience
    )
  return state.replace_extras(**more)


def token_loss(
  model: t5.T5Config,
  params: PyTree,
  batch: Batch,
  dropout_keys: jax.Array | None = None,
) -> metrics.Average:
  """Computes the cross-entropy of the target tokens.

  Args:
    model: The model's sizes.
    params: Its parameters.
    batch: The examples.
    dropout_keys: A key for each example, or `None` for no dropout.

  Returns:
    The sum over the tokens that are not padding, and their number.
  """
  logits = t5.T5(model).apply({'params': params}, batch, dropout_keys)
  targets = batch['decoder_target_tokens']
  one_hot = jax.nn.one_hot(targets, model.vocab_size)
  losses = optax.softmax_cross_entropy(logits, one_hot)
  return metrics.Average.from_model_output(losses, mask=targets > 0)


def _gradients(
  experiment: config.Experiment, state: State, batch: Batch
) -> Any:
  """Computes a batch's loss and gradient, accumulated over its microbatches.

  It returns `(loss, gradient)`, the next loss scale or `None`, and whether the
  scaled gradient was finite.
  """
  tokens = jnp.sum(batch['decoder_target_tokens'] > 0)
  keys = jax.random.split(extras.step_rng(state), experiment.batch_size)
  scale = state.extras.get('loss_scale')

  def of_part(part: Any) -> Any:
    def loss(params: Any) -> jax.Array:
      return token_loss(experiment.model, params, *part).total / tokens

    if scale is None:
      return jax.value_and_grad(loss)(state.params), None, True
    new_scale, finite, *result = scale.value_and_grad(loss)(state.params)
    return tuple(result), new_scale, finite

  if experiment.microbatches == 1:
    return of_part((batch, keys))

  def add(carry: Any, part: Any) -> Any:
    total, old_scale, all_finite = carry
    result, new_scale, finite = of_part(part)
    # The first overflow decides the scale.
    new_scale = optax.tree.where(all_finite, new_scale, old_scale)
    return (optax.tree.add(total, result), new_scale, all_finite & finite), None

  def split(x: jax.Array) -> jax.Array:
    # Every nth example, so that each part stays spread over the devices.
    return x.reshape(-1, experiment.microbatches, *x.shape[1:]).swapaxes(0, 1)

  start = (0.0, optax.tree.zeros_like(state.params, jnp.float32)), scale, True
  return jax.lax.scan(add, start, jax.tree.map(split, (batch, keys)))[0]


def train_step(
  experiment: config.Experiment, state: State, batch: Batch
) -> tuple[State, dict[str, jax.Array]]:
  """Takes one training step.

  Args:
    experiment: The settings.
    state: The state.
    batch: The examples.

  Returns:
    The next state, and scalars about the step, such as `loss`. Among them,
    `finite` is false if the run has diverged.
  """
  (loss, grads), scale, finite = _gradients(experiment, state, batch)
  schedule = experiment.learning_rate
  rate = schedule(state.step) if callable(schedule) else schedule
  report = {
    'loss': loss,
    'learning_rate': experiment.optimizer._applied_rate(rate, state.step),
    'gradient_norm': optax.tree.norm(optax.tree.cast(grads, jnp.float32)),
  }
  value = loss if experiment.guard else None
  if scale is None:
    state = extras.apply_gradient(state, grads, rate, value=value)
    # A slot overflows only if the gradient's norm or a parameter does, and a
    # check of each one would take long to compile.
    checked = [loss, report['gradient_norm'], state.params]
  else:
    report['loss_scale'] = state.extras['loss_scale'].scale
    state = state.replace_extras(loss_scale=scale)
    state = extras.apply_gradient(
      state, grads, rate, finite=finite, value=value
    )
    checked = [state.params]
  if guard := state.extras.get('guard'):
    checked = [state.params]  # The guard deals with a bad loss or gradient.
  floats = [
    x for x in jax.tree.leaves(checked) if jnp.issubdtype(x.dtype, jnp.floating)
  ]
  report['finite'] = jnp.stack([jnp.isfinite(x).all() for x in floats]).all()
  if guard:
    report['finite'] &= ~guard.diverged
    report |= {'skipped': guard.skipped, 'rollbacks': guard.rollbacks}
  return state, {name: x for name, x in report.items() if x is not None}


def eval_step(
  experiment: config.Experiment, state: State, batch: Batch
) -> dict[str, metrics.Average]:
  """Evaluates one batch.

  Args:
    experiment: The settings.
    state: The state.
    batch: The examples.

  Returns:
    `eval_loss`, and `ema_eval_loss` if the state has an average.
  """
  params = state.for_inference().params
  result = {'eval_loss': token_loss(experiment.model, params, batch)}
  if ema := state.extras.get('ema'):
    result['ema_eval_loss'] = token_loss(experiment.model, ema.params, batch)
  return result


def check_batch_size(experiment: config.Experiment) -> None:
  """Checks that the batch divides among the microbatches and the devices.

  Args:
    experiment: The settings.

  Raises:
    ValueError: If it does not.
  """
  partitioner = experiment.partitioner
  parts = experiment.microbatches * partitioner.data_mesh_size
  if experiment.batch_size % parts:
    raise ValueError(
      f'BATCH_SIZE is {experiment.batch_size}, but {experiment.microbatches} '
      f'microbatches on a data axis of {partitioner.data_mesh_size} need a '
      f'multiple of {parts}.'
    )


def partition(
  experiment: config.Experiment, state: State
) -> tuple[Callable[..., Any], Callable[..., Any]]:
  """Partitions the two steps over the experiment's mesh.

  Args:
    experiment: The settings.
    state: The state, which may be abstract.

  Returns:
    `train_step` and `eval_step`, as functions of the state and a batch.
  """
  partitioner = experiment.partitioner
  axes = partitioner.get_mesh_axes(state)
  replicated = jax.sharding.PartitionSpec()
  arguments = axes, partitioner.data_partition_spec
  train = functools.partial(train_step, experiment)
  return (
    partitioner.partition(
      train, arguments, (axes, replicated), donate_argnums=0
    ),
    partitioner.partition(
      functools.partial(eval_step, experiment), arguments, replicated
    ),
  )
