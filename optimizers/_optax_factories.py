"""Wraps optax's factories, so that equal arguments give equal optimizers."""

from collections.abc import Callable, Sequence
import functools
import inspect
from typing import Any

import jax
import optax

from trainstate._tree._types import PyTree
from trainstate.optimizers import _base
from trainstate.optimizers import _dataflow
from trainstate.optimizers import _leaf_kinds
from trainstate.optimizers import _optax


class _Built(_optax.OptaxWrapper):
  """An `OptaxWrapper` that is compared by the factory call that made it.

  Two calls of an optax factory never give equal results, and jit would compile
  once for each.
  """

  def __init__(self, factory: Callable[..., Any], args: Any, kwargs: Any):
    self._call = (factory, args, kwargs)
    super().__init__(self._build())

  def __setattr__(self, name: str, value: object) -> None:
    # T5X lets a program replace the transformation. The factory call then no
    # longer describes this optimizer, so it becomes a plain wrapper.
    if name == 'optax_optimizer' and name in vars(self):
      del self._call
      object.__setattr__(self, '__class__', _optax.OptaxWrapper)
    object.__setattr__(self, name, value)

  def _build(self) -> Any:
    """Calls the factory with the stored arguments, and returns its result."""
    factory, args, kwargs = self._call
    return factory(*args, **kwargs)

  @property
  def name(self) -> str:
    return getattr(self._call[0], '__name__', 'optax')

  def _identity(self) -> Any:
    if getattr(self._call[0], '__module__', '').startswith('optax.'):
      return self._call
    # A user's factory may have read a config that has changed since.
    return self._call, self.optax_optimizer

  def _is_stock(self) -> bool:
    return getattr(self._call[0], '__module__', '') == optax.adam.__module__

  def _applied_rate(self, rate: Any, step: Any) -> Any:
    own = self._call[2].get(_optax.RATE)
    return own(step) if callable(own) else own


class _RatePerStep(_Built):
  """An optimizer without a learning rate, which each step has to give.

  It calls the optax factory again at each step, with that step's rate.
  """

  def _build(self, learning_rate: Any = 1.0) -> Any:
    factory, args, kwargs = self._call
    return factory(*args, **kwargs, learning_rate=learning_rate)

  def init_state(self, params: Any) -> _base.OptimizerState:
    floats = _leaf_kinds.hide_integers(params, params)
    # One leaf is enough to see whether the rate gets into the state. The full
    # tree is traced only if that fails, as it does with a mask.
    try:
      stores_rate = self._stores_rate(jax.tree.leaves(floats)[:1])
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
    """Returns whether any initial slot is computed from the learning rate."""

    def init(rate: Any, params: PyTree) -> tuple[PyTree]:
      return (self._init(params, self._build(rate)),)

    graph = _dataflow.Graph(init, 1.0, params)
    rate = graph.args[0][()]
    return any(x.sources & rate.sources for x in graph.results[0].values())

  def _for_step(self, learning_rate: Any, params: Any) -> Any:
    """Builds the optax transformation for a step with this learning rate.

    Without a rate it uses the factory's default, provided that gives the same
    slots, and otherwise raises `ValueError`.
    """
    if learning_rate is not None:
      return self._build(learning_rate)
    default = inspect.signature(self._call[0]).parameters[_optax.RATE].default
    if default is not inspect.Parameter.empty:
      tx = self._build(default)
      own, other = (
        jax.tree.structure(
          jax.eval_shape(functools.partial(self._init, tx=each), params)
        )
        for each in (self.optax_optimizer, tx)
      )
      if own == other:
        return tx
    raise ValueError(_base.NO_RATE.format(name=self.name))


def wrap_optax_optimizer(
  optax_optimizer: Callable[..., optax.GradientTransformation],
) -> Callable[..., _optax.OptaxWrapper]:
  """Turns an optax factory into a factory of `OptaxWrapper`s.

  Args:
    optax_optimizer: A function such as `optax.adamw`.

  Returns:
    A function with the same arguments. Called without a `learning_rate`, it
    gives an optimizer that takes its rate at each step.

  Examples:
    >>> import optax
    >>> from trainstate import optimizers
    >>> nadam = optimizers.wrap_optax_optimizer(optax.nadam)
    >>> nadam(1e-3) == nadam(learning_rate=1e-3)
    True
  """
  signature = inspect.signature(optax_optimizer)
  rate = signature.parameters.get(_optax.RATE)
  by_name = all(
    p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    for p in signature.parameters.values()
  )

  @functools.wraps(optax_optimizer)
  def factory(*args: Any, **kwargs: Any) -> _optax.OptaxWrapper:
    given = signature.bind_partial(*args, **kwargs).arguments
    if by_name:
      args, kwargs = (), dict(given)
    # For some factories an explicit None is a setting: no scaling at all.
    explicit = (
      rate is not None and rate.default is None and _optax.RATE in given
    )
    if rate is None or explicit or given.get(_optax.RATE) is not None:
      return _Built(optax_optimizer, args, kwargs)
    kwargs.pop(_optax.RATE, None)
    return _RatePerStep(optax_optimizer, args, kwargs)

  # Gin files these under the module that users import them from.
  factory.__module__ = 'trainstate.optimizers'
  return factory


def chain(
  transformations: Sequence[optax.GradientTransformation],
) -> _optax.OptaxWrapper:
  """Combines optax transformations into one optimizer.

  Args:
    transformations: Plain optax transformations, in the order to apply them.

  Returns:
    An optimizer that applies them one after another.

  Raises:
    TypeError: If an element is not an optax transformation.
  """
  for tx in transformations:
    if not hasattr(tx, 'update'):
      raise TypeError(
        '`chain` takes one list of optax transformations, such as '
        f'[optax.clip(1.0), optax.adam(1e-3)], but found a {type(tx).__name__}.'
      )
  return _Built(optax.chain, tuple(transformations), {})
