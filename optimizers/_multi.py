"""Different optimizers for different parameters, and none for the rest."""

from collections.abc import Callable, Collection, Sequence
import copy
import dataclasses
import functools
import operator
from typing import Any, TypeAlias
import warnings

import jax
import jax.numpy as jnp

from trainstate._flax import _axes
from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate.optimizers import _adafactor
from trainstate.optimizers import _base
from trainstate.optimizers import _selection
from trainstate.optimizers._selection import Paths
from trainstate.optimizers._selection import Selector

#: The axis names of each parameter, or `None` for one that has no names.
ParamAxes: TypeAlias = dict[_trees.Names, _axes.Axes | None]


class MultiOptimizer(_base.OptimizerDef):
  """Gives each member the parameters that its regex or traversal selects.

  A regex has to match a whole path, such as `encoder/layers_0/mlp/wo/kernel`.
  Parameters that no member selects are frozen: they have no slots, and need no
  gradient.

  The `learning_rate` of a step is one rate for all members, or a list with a
  rate for each. There `None` stands for a member that has a rate of its own.

  Args:
    traversals_and_optimizers: Pairs of a regex or a Flax traversal, and the
      optimizer for the parameters that it selects.
    clip_by_global_norm: If given, the gradients of all members are scaled down
      together, so that their joint norm is at most this. Frozen parameters do
      not count.

  Raises:
    ValueError: If the argument is not a list of such pairs. Creating a state
      raises it if members overlap, or if one selects nothing.

  Examples:
    >>> import jax.numpy as jnp
    >>> from trainstate import TrainState, optimizers
    >>> optimizer = optimizers.MultiOptimizer([('head', optimizers.sgd(0.5))])
    >>> params = {'body': jnp.ones(1), 'head': jnp.ones(1)}
    >>> state = TrainState.create(optimizer, {'params': params})
    >>> state = state.apply_gradient({'head': jnp.ones(1)})
    >>> state.params['body'].item(), state.params['head'].item()
    (1.0, 0.5)

    >>> optimizer = optimizers.MultiOptimizer(
    ...   [('body', optimizers.sgd()), ('head', optimizers.sgd())],
    ...   clip_by_global_norm=5.0,
    ... )
    >>> state = TrainState.create(optimizer, {'params': params})
    >>> grads = {'body': jnp.full(1, 6.0), 'head': jnp.full(1, 8.0)}
    >>> state = state.apply_gradient(grads, learning_rate=[1.0, 0.5])
    >>> state.params['body'].item(), state.params['head'].item()
    (-2.0, -1.0)
  """

  clip_by_global_norm: float | None = None

  def __init__(
    self,
    traversals_and_optimizers: Sequence[tuple[Selector, _base.OptimizerDef]],
    *,
    clip_by_global_norm: float | None = None,
  ):
    if clip_by_global_norm is not None:
      if not clip_by_global_norm > 0:
        raise ValueError(
          f'`clip_by_global_norm` is {clip_by_global_norm!r}. Give a positive '
          'number, or None for no clipping.'
        )
      self.clip_by_global_norm = clip_by_global_norm
    pairs: list[Any] = [tuple(pair) for pair in traversals_and_optimizers]
    if not pairs or not all(
      len(pair) == 2 and hasattr(pair[1], 'init_state') for pair in pairs
    ):
      raise ValueError(
        'MultiOptimizer takes one list of (regex or traversal, optimizer def) '
        "pairs, such as [('decoder/.*', optimizers.adamw(1e-3))]."
      )
    #: For each member, what selects its parameters.
    self.traversals = tuple(traversal for traversal, _ in pairs)
    #: The members.
    self.sub_optimizers = tuple(member for _, member in pairs)
    super().__init__(hyper_params=None)

  @property
  def name(self) -> str:
    """The optimizer's name in summaries and checkpoints."""
    return f'MultiOptimizer({", ".join(m.name for m in self.sub_optimizers)})'

  def _applied_rate(self, rate: Any, step: Any) -> Any:
    members = zip(self.sub_optimizers, self._rates(rate))
    first, *rest = (member._applied_rate(own, step) for member, own in members)
    return first if all(other is first for other in rest) else None

  def _rates(self, rate: Any) -> Sequence[Any]:
    """Returns each member's learning rate, given that of a step."""
    count = len(self.sub_optimizers)
    if not isinstance(rate, list | tuple):
      if count > 1 and getattr(rate, 'shape', None) == (count,):
        warnings.warn(
          '`learning_rate` is an array, so every member multiplies the last '
          'axis of its updates by all of it. To give each member one of the '
          'rates, pass `list(learning_rate)`.',
          stacklevel=2,
        )
      return [rate] * count
    if len(rate) != count:
      raise ValueError(
        f'`learning_rate` has {len(rate)} rates, but {self.name} has {count} '
        'members. Give one rate for all of them, or one for each, with None '
        'for a member that has its own.'
      )
    return rate

  def _for_model(self, axes: ParamAxes) -> 'MultiOptimizer':
    """Returns this optimizer with the model's axis names passed to members."""
    members = tuple(for_model(x, axes) for x in self.sub_optimizers)
    if all(map(operator.is_, members, self.sub_optimizers)):
      return self
    result = copy.copy(self)
    result.sub_optimizers = members
    return result

  def _evaluation_params(
    self, params: PyTree, state: _base.OptimizerState
  ) -> PyTree:
    evaluated: dict[_trees.Names, Any] = {}
    for _, member in self._members(params, state):
      own = evaluation_params(member.optimizer_def, member.target, member.state)
      evaluated.update(_trees.flatten(own))
    return _trees.map_with_names(evaluated.get, params)

  def _update_applied(
    self, old_state: _base.OptimizerState, new_state: _base.OptimizerState
  ) -> bool | jax.Array:
    """Returns whether any member made an update between the two states."""
    if self._mirrors_params:  # Adafactor holds no step back.
      return True
    flags = [
      member._update_applied(
        old_state.replace(param_states=old), new_state.replace(param_states=new)
      )
      if hasattr(member, '_update_applied')
      else True
      for member, old, new in zip(
        self.sub_optimizers,
        self._slots_by_member(old_state.param_states),
        self._slots_by_member(new_state.param_states),
      )
    ]
    if any(flag is True for flag in flags):
      return True
    return functools.reduce(operator.or_, flags)

  def __copy__(self) -> 'MultiOptimizer':
    result = object.__new__(type(self))
    vars(result).update(vars(self))
    result.sub_optimizers = tuple(map(copy.copy, self.sub_optimizers))
    return result

  @property
  def set_param_axes(self) -> Callable[[Any], None]:
    """The method that passes each member the axes of its parameters.

    It exists only if a member has it, because a state requires axis names of
    every optimizer that has this attribute.
    """
    if not any(hasattr(m, 'set_param_axes') for m in self.sub_optimizers):
      raise AttributeError('No member has `set_param_axes`.')
    return self._set_param_axes

  def _set_param_axes(self, param_logical_axes: Any) -> None:
    """Calls `set_param_axes` on each member that has it, with its own axes."""
    axes = _trees.flatten_specs(param_logical_axes)
    # One def may serve several members, each with other parameters.
    self.sub_optimizers = tuple(map(copy.copy, self.sub_optimizers))
    for member, paths in self._assign(param_logical_axes):
      if hasattr(member, 'set_param_axes'):
        member.set_param_axes(_selection.subtree(axes, paths))

  def _assign(self, tree: Any) -> list[tuple[Any, Paths]]:
    """Returns each member, with the paths of its parameters."""
    paths = _selection.divide(tree, self.traversals)
    return list(zip(self.sub_optimizers, paths))

  @property
  def _mirrors_params(self) -> bool:
    """Whether all slots form one tree like the parameters, as in T5X.

    That is the case if every member is an `Adafactor`.
    """
    return all(isinstance(m, _adafactor.Adafactor) for m in self.sub_optimizers)

  def _join_slots(self, params: Any, slots: list[Any]) -> Any:
    """Combines all members' slots into this optimizer's `param_states`."""
    if not self._mirrors_params:
      return tuple(slots)
    merged: dict[_trees.Names, Any] = {}
    for part in slots:
      merged.update(_trees.flatten(part, is_leaf=_adafactor.is_slots))
    return _trees.map_with_names(lambda names, _: merged.get(names), params)

  def _slots_by_member(self, slots: PyTree) -> Sequence[PyTree]:
    """Splits this optimizer's `param_states` into the slots of each member."""
    return slots

  def _members(
    self, params: Any, state: Any
  ) -> list[tuple[Paths, _base.Optimizer]]:
    """Returns each member's paths, and an `Optimizer` with its own slots."""
    leaves = _trees.flatten(params)
    assigned = self._assign(params)
    slots = state.param_states
    if self._mirrors_params:
      flat = _trees.flatten(slots, is_leaf=_adafactor.is_slots)
      slots = [_selection.subtree(flat, paths) for _, paths in assigned]
    else:
      slots = self._slots_by_member(slots)
    return [
      (
        paths,
        _base.Optimizer(
          member,
          _base.OptimizerState(state.step, own),
          _selection.subtree(leaves, paths),
        ),
      )
      for (member, paths), own in zip(assigned, slots)
    ]

  def init_state(self, params: PyTree) -> _base.OptimizerState:
    """Creates the state before the first step.

    Args:
      params: All the parameters, frozen ones included.

    Returns:
      A tuple of each member's slots, at step 0. If all the members are
      `Adafactor`s, the slots form one tree shaped like `params`.

    Raises:
      ValueError: If members overlap, or one selects nothing.
    """
    leaves = _trees.flatten(params)
    slots = [
      member.init_state(_selection.subtree(leaves, paths)).param_states
      for member, paths in self._assign(params)
    ]
    step = jnp.zeros((), jnp.int32)
    return _base.OptimizerState(step, self._join_slots(params, slots))

  def update_hyper_params(
    self, **hyper_param_overrides: Any
  ) -> _base.HyperParams:
    """Returns the hyperparameters for one step.

    Args:
      **hyper_param_overrides: New values, for the members that have them.

    Returns:
      A list of each member's hyperparameters.

    Raises:
      ValueError: If no member has a hyperparameter of a given name.
    """
    overrides = hyper_param_overrides
    swapped = overrides.pop('hyper_params', None)
    rates = self._rates(overrides.get('learning_rate'))
    result, unused = [], set(overrides) - {'learning_rate', 'value'}
    for index, member in enumerate(self.sub_optimizers):
      own = dict(overrides)
      if 'learning_rate' in own:
        own['learning_rate'] = rates[index]
      if dataclasses.is_dataclass(member.hyper_params):
        own = {k: v for k, v in own.items() if hasattr(member.hyper_params, k)}
      unused -= own.keys()
      if swapped is not None:
        own['hyper_params'] = swapped[index]
      result.append(_base.hyper_params_for(member, own))
    if unused:
      raise ValueError(
        f'No member of {self.name} has the hyperparameter '
        f'{", ".join(sorted(unused))}.'
      )
    return result

  def apply_gradient(
    self,
    hyper_params: _base.HyperParams,
    params: PyTree,
    state: _base.OptimizerState,
    grads: PyTree,
  ) -> tuple[PyTree, _base.OptimizerState]:
    """Lets each member take one step.

    Args:
      hyper_params: The result of `update_hyper_params`.
      params: The parameters.
      state: The state before the step.
      grads: A gradient for each parameter that is not frozen.

    Returns:
      The parameters and the state after the step.
    """
    hyper_params = hyper_params or self.update_hyper_params()
    flat_grads = _trees.flatten(grads)
    if self.clip_by_global_norm is not None:
      frozen = frozen_paths(self, params)
      flat_grads = _selection.clip_jointly(
        flat_grads, frozen, self.clip_by_global_norm
      )
    updated: dict[_trees.Names, Any] = {}
    slots = []
    for (paths, member), own in zip(self._members(params, state), hyper_params):
      if isinstance(own, dict):  # optax's extra arguments.
        own = _selection.extra_args_for(own, params, paths)
      new_params, new_state = member.optimizer_def.apply_gradient(
        own, member.target, member.state, _selection.subtree(flat_grads, paths)
      )
      updated.update(_trees.flatten(new_params))
      slots.append(new_state.param_states)
    return _trees.map_with_names(updated.get, params), _base.OptimizerState(
      state.step + 1, self._join_slots(params, slots)
    )

  def derive_logical_axes(
    self, optimizer: _base.Optimizer, param_logical_axes: PyTree
  ) -> _base.Optimizer:
    """Lets each member give its slots their axes.

    Args:
      optimizer: The optimizer, which may be abstract.
      param_logical_axes: A `PartitionSpec` or `None` for each parameter.

    Returns:
      The optimizer with a logical `PartitionSpec` or `None` for each leaf.

    Raises:
      ValueError: If a member has no `derive_logical_axes`.
    """
    axes = _trees.flatten_specs(param_logical_axes)
    slots = []
    for paths, member in self._members(optimizer.target, optimizer.state):
      derive = _base.axes_method(member.optimizer_def)
      slots.append(
        derive(member, _selection.subtree(axes, paths)).state.param_states
      )
    joined = self._join_slots(optimizer.target, slots)
    return optimizer.replace(
      target=param_logical_axes, state=_base.OptimizerState(None, joined)
    )


class Subset(MultiOptimizer):
  """Applies one optimizer to some of the parameters, and freezes the rest.

  It has the name and the slot paths of that optimizer.
  """

  def __init__(
    self, paths: Collection[_trees.Names], inner: _base.OptimizerDef
  ):
    super().__init__([(frozenset(paths), inner)])  # type: ignore[list-item]

  @property
  def name(self) -> str:
    return self.sub_optimizers[0].name

  def _join_slots(self, params: PyTree, slots: list[PyTree]) -> PyTree:
    if self._mirrors_params:
      return super()._join_slots(params, slots)
    return slots[0]

  def _slots_by_member(self, slots: PyTree) -> Sequence[PyTree]:
    return [slots]

  def _rates(self, rate: Any) -> Sequence[Any]:
    return [rate]  # A list of rates is meant for the inner optimizer.

  def state_dict(
    self, target: PyTree, state: _base.OptimizerState
  ) -> dict[str, Any]:
    return self.sub_optimizers[0].state_dict(target, state)


def for_model(optimizer_def: Any, axes: ParamAxes) -> Any:
  """Returns a def that knows the model's axis names, if it has a use for them.

  Unlike `set_param_axes`, this changes no def, and names are optional.
  """
  hook = getattr(optimizer_def, '_for_model', None)
  return optimizer_def if hook is None else hook(axes)


def evaluation_params(
  optimizer_def: Any, params: PyTree, state: _base.OptimizerState
) -> PyTree:
  """Returns the weights to evaluate, which for most optimizers are `params`.

  The def need not be a subclass of `OptimizerDef`.
  """
  hook = getattr(optimizer_def, '_evaluation_params', None)
  return params if hook is None else hook(params, state)


def frozen_paths(optimizer_def: Any, params: PyTree) -> set[_trees.Names]:
  """Returns the paths of the parameters that an optimizer never changes."""
  # `low_precision` keeps the optimizer that it wraps as `inner`.
  optimizer_def = getattr(optimizer_def, 'inner', optimizer_def)
  if not isinstance(optimizer_def, MultiOptimizer):
    return set()
  leaves = _trees.flatten(params)
  frozen = set(leaves)
  for member, paths in optimizer_def._assign(params):
    frozen -= paths.keys() - frozen_paths(
      member, _selection.subtree(leaves, paths)
    )
  return frozen
