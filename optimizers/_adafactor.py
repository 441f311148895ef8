"""Adafactor (Shazeer and Stern, 2018, arXiv:1804.04235), as T5X has it."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from flax import struct
import jax
import jax.numpy as jnp
import optax

from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate.optimizers import _base
from trainstate.optimizers import _factor_rules
from trainstate.optimizers import _leaf_kinds

#: A number or a flag, which may be traced. Most may also be an `HParamMap`.
Setting: TypeAlias = Any


class _AdafactorHyperParams(struct.PyTreeNode):
  """The type of `Adafactor(...).hyper_params`. `Adafactor` has the details.

  Attributes:
    learning_rate: The step size, unless each step gives one.
    factored: Whether second moments are factored.
    multiply_by_parameter_scale: Whether steps are relative to the parameter.
    beta1: The decay of the momentum, if there is any.
    decay_rate: The exponent in the schedule of the second moment's decay.
    step_offset: The step at which that schedule starts.
    clipping_threshold: The largest root mean square of an update.
    weight_decay_rate: The share of a parameter that each step takes away.
    min_dim_size_to_factor: The shortest dimension that is factored.
    epsilon1: Is added to squared gradients.
    epsilon2: The smallest parameter scale.
    factor_map: Each parameter's factor rule.
    logical_factor_rules: What each logical axis is to the factoring.
    weight_decay_rate_lr_exponent: Scales weight decay by a power of the rate.
    global_norm_clip_threshold: The largest norm of all gradients together.
    max_parameter_scale: The largest parameter scale.
    skip_nan_updates: Whether an element whose update is NaN stays as it is.
  """

  learning_rate: Setting
  factored: bool
  multiply_by_parameter_scale: Setting
  beta1: Setting
  decay_rate: Setting
  step_offset: Setting
  clipping_threshold: Setting
  weight_decay_rate: Setting
  min_dim_size_to_factor: int
  epsilon1: Setting
  epsilon2: Setting
  factor_map: Setting = None
  logical_factor_rules: Setting = None
  weight_decay_rate_lr_exponent: Setting = None
  global_norm_clip_threshold: Setting = None
  max_parameter_scale: Setting = None
  skip_nan_updates: bool = False


class _AdafactorParamState(struct.PyTreeNode):
  """A parameter's slots. Those that it does not use are zeros of shape (1,).

  Attributes:
    v_row: One factor of the second moment.
    v_col: The other factor.
    v: The second moment of a parameter that is not factored.
    m: The momentum.
  """

  v_row: PyTree
  v_col: PyTree
  v: PyTree
  m: PyTree


def is_slots(x: Any) -> bool:
  """Returns whether `x` is the node with a parameter's Adafactor slots."""
  return isinstance(x, _AdafactorParamState)


class Adafactor(_base.OptimizerDef):
  """The Adafactor optimizer, with T5X's options and slots.

  It takes Adam-like steps, but keeps only the row and column means of a
  matrix's squared gradients. Integer parameters stay as they are, and complex
  ones are refused.

  Examples:
    >>> import jax.numpy as jnp
    >>> from trainstate import adafactor
    >>> params = {'w': jnp.ones((128, 256))}
    >>> optimizer = adafactor.Adafactor(0.01).create(params)
    >>> slots = optimizer.state.param_states['w']
    >>> slots.v_row.shape, slots.v_col.shape
    ((128,), (256,))
  """

  def __init__(
    self,
    learning_rate: jax.typing.ArrayLike | None = None,
    factored: bool = True,
    multiply_by_parameter_scale: bool | _factor_rules.HParamMap = True,
    beta1: float | None = None,
    decay_rate: float = 0.8,
    step_offset: int = 0,
    clipping_threshold: float | None = 1.0,
    weight_decay_rate: float | None = None,
    min_dim_size_to_factor: int = 128,
    epsilon1: float = 1e-30,
    epsilon2: float = 1e-3,
    dtype_momentum: jax.typing.DTypeLike = jnp.float32,
    factor_map: Mapping[str, Any] | _factor_rules.HParamMap | None = None,
    logical_factor_rules: Mapping[Any, _factor_rules.FactorDim | str | None]
    | None = None,
    weight_decay_rate_lr_exponent: float | None = None,
    global_norm_clip_threshold: float | None = None,
    max_parameter_scale: float | None = None,
    skip_nan_updates: bool = False,
  ):
    """Sets the hyperparameters.

    Args:
      learning_rate: Used at the steps that give none.
      factored: Whether any parameter is factored.
      multiply_by_parameter_scale: Make steps relative to the parameter's RMS.
      beta1: The momentum's decay; `None` keeps no momentum.
      decay_rate: The second moment decays by `1 - step ** -decay_rate`.
      step_offset: The step at which that schedule starts.
      clipping_threshold: The largest RMS of an update before it is scaled.
      weight_decay_rate: Decay per step, not scaled by the learning rate.
      min_dim_size_to_factor: Matrices with a shorter side are not factored.
      epsilon1: Added to the squared gradient.
      epsilon2: The least parameter scale.
      dtype_momentum: The type in which momentum is kept.
      factor_map: A parameter's path to its tuple of `FactorDim`s.
      logical_factor_rules: A logical axis to its `FactorDim`. These replace
        `factor_map` once the optimizer meets a model.
      weight_decay_rate_lr_exponent: Multiplies the weight decay by the learning
        rate to this power.
      global_norm_clip_threshold: The largest norm of all gradients together.
      max_parameter_scale: The largest parameter scale.
      skip_nan_updates: Keep the old value of each element that would be NaN.

    Raises:
      ValueError: If a string in `logical_factor_rules` names no `FactorDim`.
    """
    if logical_factor_rules is not None:
      logical_factor_rules = {
        name: _factor_rules.factor_name_to_factordim(part)
        for name, part in logical_factor_rules.items()
      }
    super().__init__(
      _AdafactorHyperParams(
        learning_rate,
        factored,
        multiply_by_parameter_scale,
        beta1,
        decay_rate,
        step_offset,
        clipping_threshold,
        weight_decay_rate,
        min_dim_size_to_factor,
        epsilon1,
        epsilon2,
        factor_map,
        logical_factor_rules,
        weight_decay_rate_lr_exponent,
        global_norm_clip_threshold,
        max_parameter_scale,
        skip_nan_updates,
      )
    )
    self.dtype_momentum = jnp.dtype(dtype_momentum)

  def _identity(self) -> Any:
    settings = vars(self.hyper_params)
    return {**super()._identity(), 'hyper_params': settings}

  def set_param_axes(self, param_logical_axes: PyTree) -> None:
    """Derives `factor_map` from the axes, if there are logical rules.

    Args:
      param_logical_axes: A `PartitionSpec` or `None` for each parameter.

    Raises:
      ValueError: If an axis has no rule in `logical_factor_rules`.
    """
    rules = self.hyper_params.logical_factor_rules
    if rules is None:
      return
    factor_map = {}
    for names, axes in _trees.flatten_specs(param_logical_axes).items():
      path = '/'.join(names)
      factor_map[path] = _factor_rules.rule_from_axes(path, axes, rules)
    self.hyper_params = self.hyper_params.replace(factor_map=factor_map)

  def _factoring(self, param: Any, path: str) -> _factor_rules.Factoring:
    """Returns the row and column dimensions that a parameter is factored by."""
    hp = self.hyper_params
    rule: Any = _factor_rules.HEURISTIC_RULE
    if not hp.factored:
      rule = None
    elif hp.factor_map is not None:
      rule = hp.factor_map[path]
    return _factor_rules.factoring(
      path, _trees.shape_of(param), rule, hp.min_dim_size_to_factor
    )

  def init_param_state(
    self, param: jax.Array, path: str
  ) -> _AdafactorParamState:
    """Creates the slots of one parameter.

    Args:
      param: The parameter.
      path: Its path, such as `encoder/mlp/wi/kernel`.

    Returns:
      Its slots, all zero.

    Raises:
      ValueError: If the parameter is complex, or no factor rule fits its shape.
    """
    if jnp.iscomplexobj(param):
      raise ValueError(
        f'`{path}` is complex, and Adafactor is defined for real numbers only. '
        'Give it an optax optimizer in a `MultiOptimizer`, or keep its real '
        'and imaginary parts as two parameters.'
      )
    shape = _trees.shape_of(param)
    rows, columns, _ = self._factoring(param, path)

    def zeros(used: Any, without: Any = (), dtype: Any = jnp.float32) -> Any:
      if not used:
        return jnp.zeros((1,), jnp.float32)
      kept = [size for dim, size in enumerate(shape) if dim not in without]
      return jnp.zeros(kept, dtype)

    return _AdafactorParamState(
      v_row=zeros(rows, columns),
      v_col=zeros(rows, rows),
      v=zeros(not rows),
      m=zeros(self.hyper_params.beta1 is not None, dtype=self.dtype_momentum),
    )

  def init_state(self, params: PyTree) -> _base.OptimizerState:
    """Creates the state before the first step.

    Args:
      params: The parameters to train.

    Returns:
      The result of `init_param_state` for each parameter, at step 0.
    """
    slots = _trees.map_with_names(
      lambda names, x: self.init_param_state(x, '/'.join(names)), params
    )
    return _base.OptimizerState(jnp.zeros((), jnp.int32), slots)

  def apply_param_gradient(
    self,
    step: jax.Array,
    hyper_params: _AdafactorHyperParams,
    param: jax.Array,
    state: _AdafactorParamState,
    grad: jax.Array,
    path: str,
  ) -> tuple[jax.Array, _AdafactorParamState]:
    """Takes one step for one parameter.

    Args:
      step: The number of steps taken so far.
      hyper_params: The result of `update_hyper_params`.
      param: The parameter.
      state: Its slots.
      grad: Its gradient.
      path: Its path.

    Returns:
      The parameter and its slots after the step.

    Raises:
      ValueError: If there is no learning rate.
    """
    hp = hyper_params
    if hp.learning_rate is None:
      raise ValueError(_base.NO_RATE.format(name=self.name))
    if _leaf_kinds.is_integer(param):
      return param, state
    dims = self._factoring(param, path)
    old = jnp.asarray(param)
    age = jnp.maximum(step - hp.step_offset, 0).astype(jnp.float32) + 1
    update, update_rms, new_state = _precondition(
      jnp.asarray(grad, jnp.float32), state, dims, 1 - age**-hp.decay_rate, hp
    )

    size = hp.learning_rate
    relative = hp.multiply_by_parameter_scale
    if isinstance(relative, _factor_rules.HParamMap):
      relative = relative[path]
    if relative:
      scale = jnp.maximum(_rms(old, dims.unbatched), hp.epsilon2)
      if hp.max_parameter_scale is not None:
        scale = jnp.minimum(scale, hp.max_parameter_scale)
      size = size * scale
    if hp.clipping_threshold is not None:
      size = size / jnp.maximum(1.0, update_rms / hp.clipping_threshold)
    update = size * update

    if hp.beta1 is not None:
      update = hp.beta1 * state.m + (1 - hp.beta1) * update
      new_state = new_state.replace(m=update.astype(self.dtype_momentum))
    new = (_retained(hp) * old - update).astype(jnp.result_type(param))
    if hp.skip_nan_updates:
      return jax.tree.map(
        lambda a, b: jnp.where(jnp.isnan(a), b, a),
        (new, new_state),
        (param, state),
      )
    return new, new_state

  def apply_gradient(
    self,
    hyper_params: _AdafactorHyperParams,
    params: PyTree,
    state: _base.OptimizerState,
    grads: PyTree,
  ) -> tuple[PyTree, _base.OptimizerState]:
    """Takes one step.

    Args:
      hyper_params: The result of `update_hyper_params`.
      params: The parameters.
      state: The state before the step.
      grads: A gradient for each parameter.

    Returns:
      The parameters and the state after the step.

    Raises:
      ValueError: If there is no learning rate.
    """
    self._warn_if_low_precision(params)
    grads = _leaf_kinds.hide_integers(grads, params)
    limit = hyper_params.global_norm_clip_threshold
    if limit is not None:
      grads = optax.tree.cast(grads, jnp.float32)
      shrink = limit / jnp.maximum(optax.tree.norm(grads), limit)
      grads = optax.tree.scale(shrink, grads)
    old_slots = _trees.flatten(state.param_states, is_leaf=is_slots)
    flat_grads = _trees.flatten(grads)
    results = {
      names: self.apply_param_gradient(
        state.step,
        hyper_params,
        x,
        old_slots[names],
        flat_grads.get(names, x),  # An integer has none, and uses none.
        '/'.join(names),
      )
      for names, x in _trees.flatten(params).items()
    }
    new_params = _trees.map_with_names(lambda n, _: results[n][0], params)
    new_slots = jax.tree.structure(
      state.param_states, is_leaf=is_slots
    ).unflatten(results[names][1] for names in old_slots)
    return new_params, _base.OptimizerState(state.step + 1, new_slots)

  def derive_logical_axes(
    self, optimizer_state: _base.Optimizer, param_logical_axes: PyTree
  ) -> _base.Optimizer:
    """Gives full slots their parameter's axes. Factored ones are replicated.

    Args:
      optimizer_state: The optimizer, which may be abstract.
      param_logical_axes: A `PartitionSpec` or `None` for each parameter.

    Returns:
      The optimizer with a logical `PartitionSpec` or `None` for each leaf.
    """
    axes = _trees.flatten_specs(param_logical_axes)
    momentum = self.hyper_params.beta1 is not None

    def slots(names: _trees.Names, param: Any) -> _AdafactorParamState:
      factored = self._factoring(param, '/'.join(names)).rows
      v = None if factored else axes[names]
      m = axes[names] if momentum else None
      return _AdafactorParamState(None, None, v, m)

    param_states = _trees.map_with_names(slots, optimizer_state.target)
    return optimizer_state.replace(
      target=param_logical_axes,
      state=_base.OptimizerState(None, param_states),
    )


def _rms(x: jax.Array, dims: tuple[int, ...]) -> jax.Array:
  """Returns the root mean square of `x` over `dims`, keeping the rank."""
  return jnp.sqrt(jnp.mean(x * x, axis=dims, keepdims=True))


def _precondition(
  grad: jax.Array,
  state: _AdafactorParamState,
  dims: _factor_rules.Factoring,
  decay: Any,
  hp: _AdafactorHyperParams,
) -> tuple[jax.Array, jax.Array, _AdafactorParamState]:
  """Updates Adafactor's second moment V, and divides the gradient by its root.

  Returns grad / sqrt(V), the root mean square of that, and the new slots.

  When factored, V = R C / mean(R) for the running row and column means R and C
  (Algorithm 4 of the paper, with means for its sums).
  """

  def decayed(old: jax.Array, square: jax.Array) -> jax.Array:
    return decay * old + (1 - decay) * (square + hp.epsilon1)

  if not dims.rows:
    v = decayed(state.v, grad * grad)
    update = grad * jax.lax.rsqrt(v)
    return update, _rms(update, dims.unbatched), state.replace(v=v)
  # The square is spelled differently for each of its three sums. On CPU, XLA
  # would write a shared one to memory, which takes longer than all the rest.
  v_row = decayed(state.v_row, (grad * grad).mean(dims.columns))
  v_col = decayed(state.v_col, -(grad * -grad).mean(dims.rows))
  row = jnp.expand_dims(v_row, dims.columns)
  row = jax.lax.rsqrt(row / row.mean(dims.rows, keepdims=True))
  column = jax.lax.rsqrt(jnp.expand_dims(v_col, dims.rows))
  (lead, first), (rest, second) = sorted(  # Summing leading axes is faster.
    [(dims.rows, row), (dims.columns, column)], key=lambda pair: pair[0]
  )
  squares = (grad * first**2 * grad).mean(lead, keepdims=True) * second**2
  rms = jnp.sqrt(squares.mean(rest, keepdims=True))
  return grad * row * column, rms, state.replace(v_row=v_row, v_col=v_col)


def _retained(hp: _AdafactorHyperParams) -> Any:
  """Returns the factor by which one step's weight decay scales a parameter."""
  rate, exponent = hp.weight_decay_rate, hp.weight_decay_rate_lr_exponent
  if exponent is not None:
    rate = (1.0 if rate is None else rate) * hp.learning_rate**exponent
  return 1.0 if rate is None else 1.0 - rate
