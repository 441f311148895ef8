"""Any optax transformation as an `OptimizerDef`."""

from collections.abc import Callable, Sequence
import functools
import inspect
from typing import Any
import warnings

from flax import core
import jax
import jax.numpy as jnp
import optax

from trainstate import _serialization
from trainstate import _trees
from trainstate.optimizers import _base
from trainstate.optimizers import _optax_axes

_RATE = 'learning_rate'


class OptaxWrapper(_base.OptimizerDef):
  """An optax transformation, which brings its own learning rate."""

  def __init__(self, optax_optimizer: optax.GradientTransformation):
    if not hasattr(optax_optimizer, 'update'):
      raise TypeError(
        'Expected an optax transformation such as `optax.adam(1e-3)`, got '
        f'{optax_optimizer!r}.'
      )
    super().__init__(hyper_params=None)
    self.optax_optimizer = optax_optimizer
    self._warned = False

  @property
  def name(self) -> str:
    return 'optax' if type(self) is OptaxWrapper else super().name

  def _identity(self) -> Any:
    return {k: v for k, v in vars(self).items() if k != '_warned'}

  def _applied_rate(self, rate: Any, step: Any) -> Any:
    return None

  def init_state(self, params: Any) -> _base.OptimizerState:
    slots = self._init(params)
    paired = isinstance(params, optax.LookaheadParams)
    if isinstance(slots, optax.LookaheadState) and not paired:
      raise ValueError(
        '`optax.lookahead` needs two copies of the parameters. Give '
        '`optax.LookaheadParams(fast, slow)` as the `params` collection.'
      )
    return _base.OptimizerState(jnp.zeros((), jnp.int32), slots)

  def _is_stock(self) -> bool:
    """Whether this is one of optax's optimizers, with no part of the user's."""
    return False

  def _init(self, params: Any) -> Any:
    return _in_either_container(self.optax_optimizer.init, params)

  def update_hyper_params(self, **hyper_param_overrides: Any) -> Any:
    """The step's rate and optax's extra arguments, as a dict."""
    base = hyper_param_overrides.pop('hyper_params', None) or {}
    return {**base, **hyper_param_overrides}

  def _for_step(self, learning_rate: Any, params: Any) -> Any:
    if learning_rate is not None and not self._warned:
      self._warned = True
      warnings.warn(
        f'The `learning_rate` of this step is ignored: {self.name} was built '
        'with its own. To set it at each step, build the optimizer without '
        'one, as in `optimizers.adamw()`.',
        stacklevel=5,
      )
    return self.optax_optimizer

  def apply_gradient(
    self, hyper_params: Any, params: Any, state: Any, grads: Any
  ) -> tuple[Any, _base.OptimizerState]:
    extra = dict(hyper_params or {})
    tx = self._for_step(extra.pop(_RATE, None), params)
    plain = type(tx) is optax.GradientTransformation
    # A line search hands any other arguments on to its function.
    closed = plain or (
      self._is_stock() and not {'value_fn', 'obj_fn'} & {*extra}
    )
    if closed and (unknown := sorted(extra.keys() - {'value', 'grad'})):
      warnings.warn(
        f'{self.name} ignores {", ".join(unknown)}. A step takes '
        '`learning_rate` and `flax_mutables`; the factory takes the rest.',
        stacklevel=4,
      )
    if plain:
      extra = {}

    def update(own: Any) -> Any:
      trained = _base.differentiated(own)
      if 'grad' in extra:
        extra['grad'] = _trees.conform(extra['grad'], trained)
      return tx.update(
        _trees.conform(grads, trained), state.param_states, own, **extra
      )

    updates, slots = _in_either_container(update, params)
    updates = _trees.conform(updates, params)
    new_state = state.replace(step=state.step + 1, param_states=slots)
    return optax.apply_updates(params, updates), new_state

  def derive_logical_axes(
    self, optimizer: _base.Optimizer, param_logical_axes: Any
  ) -> _base.Optimizer:
    """The optimizer with a logical `PartitionSpec` or `None` for each leaf."""
    slots = _optax_axes.slot_axes(
      optimizer.state.param_states,
      optimizer.target,
      param_logical_axes,
      self._init,
    )
    return optimizer.replace(
      target=param_logical_axes, state=_base.OptimizerState(None, slots)
    )

  def state_dict(self, target: Any, state: Any) -> dict[str, Any]:
    """Leaves out the parts of the optax state that hold nothing."""
    return {
      'target': _serialization.to_state_dict(target),
      'state': _serialization.to_state_dict(state, keep_empty=False),
    }


def _in_either_container(work: Callable[[Any], Any], params: Any) -> Any:
  """A mask has to be frozen if the parameters are, and users mix the two."""
  try:
    return work(params)
  except ValueError as error:
    if not isinstance(params, dict | core.FrozenDict):
      raise
    other = core.freeze if isinstance(params, dict) else core.unfreeze
    try:
      return work(other(params))
    except (ValueError, TypeError):
      raise error from None


class _Built(OptaxWrapper):
  """A transformation that remembers the factory call that made it.

  Two calls of an optax factory never give equal results, and jit would compile
  once for each.
  """

  def __init__(self, factory: Callable[..., Any], args: Any, kwargs: Any):
    self._call = (factory, args, kwargs)
    super().__init__(self._build())

  def _build(self) -> Any:
    factory, args, kwargs = self._call
    return factory(*args, **kwargs)

  @property
  def name(self) -> str:
    return getattr(self._call[0], '__name__', 'optax')

  def _identity(self) -> Any:
    return self._call

  def _is_stock(self) -> bool:
    return getattr(self._call[0], '__module__', '') == optax.adam.__module__

  def _applied_rate(self, rate: Any, step: Any) -> Any:
    own = self._call[2].get(_RATE)
    return own(step) if callable(own) else own


class _RatePerStep(_Built):
  """A factory call that is completed, at each step, by that step's rate."""

  def _build(self, learning_rate: Any = 1.0) -> Any:
    factory, args, kwargs = self._call
    return factory(*args, **kwargs, learning_rate=learning_rate)

  def init_state(self, params: Any) -> _base.OptimizerState:
    # Whether the rate gets into the state does not depend on the leaves'
    # number, so the full tree is traced only when masks insist on it.
    try:
      stores_rate = self._stores_rate(jax.tree.leaves(params)[:1])
    except (ValueError, TypeError, KeyError, AttributeError):
      stores_rate = self._stores_rate(params)
    if stores_rate:
      raise ValueError(
        f'{self.name} keeps its learning rate in its state, so it cannot take '
        'one at each step. Give the rate when you build it.'
      )
    return super().init_state(params)

  def _applied_rate(self, rate: Any, step: Any) -> Any:
    return rate

  def _stores_rate(self, params: Any) -> bool:
    def init(rate: Any, params: Any) -> Any:
      return _in_either_container(self._build(rate).init, params)

    jaxpr = jax.make_jaxpr(init)(1.0, params).jaxpr
    reached = {id(jaxpr.invars[0])}
    for equation in jaxpr.eqns:
      if reached.intersection(map(id, equation.invars)):
        reached.update(map(id, equation.outvars))
    return bool(reached.intersection(map(id, jaxpr.outvars)))

  def _for_step(self, learning_rate: Any, params: Any) -> Any:
    if learning_rate is not None:
      return self._build(learning_rate)
    default = inspect.signature(self._call[0]).parameters[_RATE].default
    if default is not inspect.Parameter.empty:
      tx = self._build(default)
      own, other = (
        jax.tree.structure(jax.eval_shape(each.init, params))
        for each in (self.optax_optimizer, tx)
      )
      if own == other:
        return tx
    raise ValueError(_base.NO_RATE.format(name=self.name))


def wrap_optax_optimizer(
  optax_optimizer: Callable[..., Any],
) -> Callable[..., OptaxWrapper]:
  """Turns an optax factory into a factory of `OptaxWrapper`s.

  Called without a `learning_rate`, the new factory gives an optimizer that
  takes its rate at each step.
  """
  signature = inspect.signature(optax_optimizer)
  rate = signature.parameters.get(_RATE)
  by_name = all(
    p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    for p in signature.parameters.values()
  )

  @functools.wraps(optax_optimizer)
  def factory(*args: Any, **kwargs: Any) -> OptaxWrapper:
    given = signature.bind_partial(*args, **kwargs).arguments
    if by_name:
      args, kwargs = (), dict(given)
    # For some factories an explicit None is a setting: no scaling at all.
    explicit = rate is not None and rate.default is None and _RATE in given
    if rate is None or explicit or given.get(_RATE) is not None:
      return _Built(optax_optimizer, args, kwargs)
    kwargs.pop(_RATE, None)
    return _RatePerStep(optax_optimizer, args, kwargs)

  # Gin files these under the module that users import them from.
  factory.__module__ = 'trainstate.optimizers'
  return factory


def chain(
  transformations: Sequence[optax.GradientTransformation],
) -> OptaxWrapper:
  """Applies a sequence of plain optax transformations, one after another."""
  for tx in transformations:
    if not hasattr(tx, 'update'):
      raise TypeError(
        '`chain` takes one list of optax transformations, such as '
        f'[optax.clip(1.0), optax.adam(1e-3)], but found a {type(tx).__name__}.'
      )
  return _Built(optax.chain, tuple(transformations), {})
