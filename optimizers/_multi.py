"""Different optimizers for different parameters, and none for the rest."""

from collections.abc import Callable, Collection, Sequence
import copy
import dataclasses
import functools
import operator
import re
from typing import Any, TypeAlias

from flax import traverse_util
import jax
import jax.numpy as jnp

from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate.optimizers import _adafactor
from trainstate.optimizers import _base

# For each of a member's parameters, the keys as they are, integers too.
Paths = dict[_trees.Names, tuple[Any, ...]]
Selector: TypeAlias = str | re.Pattern[str] | traverse_util.Traversal


class MultiOptimizer(_base.OptimizerDef):
  """Gives each member the parameters that its regex or traversal selects.

  A regex has to match a whole path, such as `encoder/layers_0/mlp/wo/kernel`.
  Parameters that no member selects are frozen: they have no slots, and need no
  gradient.

  Args:
    traversals_and_optimizers: Pairs of a regex or a Flax traversal, and the
      optimizer for the parameters that it selects.

  Raises:
    ValueError: If the argument is no list of such pairs. Creating a state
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
  """

  def __init__(
    self,
    traversals_and_optimizers: Sequence[tuple[Selector, _base.OptimizerDef]],
  ):
    pairs: list[Any] = [tuple(pair) for pair in traversals_and_optimizers]
    if not pairs or not all(
      len(pair) == 2 and hasattr(pair[1], 'init_state') for pair in pairs
    ):
      raise ValueError(
        'MultiOptimizer takes one list of (regex or traversal, optimizer def) '
        "pairs, such as [('decoder/.*', optimizers.adamw(1e-3))]."
      )
    self.traversals = tuple(traversal for traversal, _ in pairs)
    self.sub_optimizers = tuple(member for _, member in pairs)
    super().__init__(hyper_params=None)

  @property
  def name(self) -> str:
    """What summaries and checkpoints call this optimizer."""
    return f'MultiOptimizer({", ".join(m.name for m in self.sub_optimizers)})'

  def _applied_rate(self, rate: Any, step: Any) -> Any:
    first, *rest = (m._applied_rate(rate, step) for m in self.sub_optimizers)
    return first if all(other is first for other in rest) else None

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
    """Whether any member changed its parameters."""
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
    """Exists only if a member has it, since having it makes names mandatory."""
    if not any(hasattr(m, 'set_param_axes') for m in self.sub_optimizers):
      raise AttributeError('No member has `set_param_axes`.')
    return self._set_param_axes

  def _set_param_axes(self, param_logical_axes: Any) -> None:
    axes = _trees.flatten_specs(param_logical_axes)
    # One def may serve several members, each with other parameters.
    self.sub_optimizers = tuple(map(copy.copy, self.sub_optimizers))
    for member, paths in self._assign(param_logical_axes):
      if hasattr(member, 'set_param_axes'):
        member.set_param_axes(_subtree(axes, paths))

  def _assign(self, tree: Any) -> list[tuple[Any, Paths]]:
    """Each member, with the paths of its parameters."""
    pairs = jax.tree.leaves_with_path(tree)
    leaves = {_trees.names_of(path): x for path, x in pairs}
    keys = {
      _trees.names_of(path): tuple(map(_trees.key_of, path))
      for path, _ in pairs
    }
    owner: dict[_trees.Names, int] = {}
    result = []
    for index, selector in enumerate(self.traversals):
      paths = select(selector, leaves)
      if not paths:
        raise ValueError(
          f'Member {index} of the MultiOptimizer, {selector!r}, matches no '
          'parameter. A regex has to match a whole path, such as '
          f'{"/".join(next(iter(leaves), ()))!r}.'
        )
      for path in paths:
        if owner.setdefault(path, index) != index:
          raise ValueError(
            f'Members {owner[path]} and {index} of the MultiOptimizer overlap: '
            f'both match `{"/".join(path)}`. Narrow one of them.'
          )
      result.append((self.sub_optimizers[index], {n: keys[n] for n in paths}))
    return result

  @property
  def _mirrors_params(self) -> bool:
    return all(isinstance(m, _adafactor.Adafactor) for m in self.sub_optimizers)

  def _join_slots(self, params: Any, slots: list[Any]) -> Any:
    if not self._mirrors_params:
      return tuple(slots)
    merged: dict[_trees.Names, Any] = {}
    for part in slots:
      merged.update(_trees.flatten(part, is_leaf=_adafactor.is_slots))
    return _trees.map_with_names(lambda names, _: merged.get(names), params)

  def _slots_by_member(self, slots: PyTree) -> Sequence[PyTree]:
    return slots

  def _members(
    self, params: Any, state: Any
  ) -> list[tuple[Paths, _base.Optimizer]]:
    """Each member as an optimizer of its own, over its part of the state."""
    leaves = _trees.flatten(params)
    assigned = self._assign(params)
    slots = state.param_states
    if self._mirrors_params:
      flat = _trees.flatten(slots, is_leaf=_adafactor.is_slots)
      slots = [_subtree(flat, paths) for _, paths in assigned]
    else:
      slots = self._slots_by_member(slots)
    return [
      (
        paths,
        _base.Optimizer(
          member, _base.OptimizerState(state.step, own), _subtree(leaves, paths)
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
      member.init_state(_subtree(leaves, paths)).param_states
      for member, paths in self._assign(params)
    ]
    step = jnp.zeros((), jnp.int32)
    return _base.OptimizerState(step, self._join_slots(params, slots))

  def update_hyper_params(
    self, **hyper_param_overrides: Any
  ) -> _base.HyperParams:
    """Gives the hyperparameters for one step.

    Args:
      **hyper_param_overrides: New values, for the members that have them.

    Returns:
      A list of each member's hyperparameters.

    Raises:
      ValueError: If no member has a hyperparameter of a given name.
    """
    overrides = hyper_param_overrides
    swapped = overrides.pop('hyper_params', None)
    result, unused = [], set(overrides) - {'learning_rate'}
    for index, member in enumerate(self.sub_optimizers):
      own = dict(overrides)
      if dataclasses.is_dataclass(member.hyper_params):
        own = {k: v for k, v in own.items() if hasattr(member.hyper_params, k)}
      unused -= own.keys()
      if swapped is not None:
        own['hyper_params'] = swapped[index]
      result.append(member.update_hyper_params(**own))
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
    updated: dict[_trees.Names, Any] = {}
    slots = []
    for (paths, member), own in zip(self._members(params, state), hyper_params):
      if isinstance(own, dict):  # optax's extra arguments.
        own = _narrow_extra_args(own, params, paths)
      new_params, new_state = member.optimizer_def.apply_gradient(
        own, member.target, member.state, _subtree(flat_grads, paths)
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
      slots.append(derive(member, _subtree(axes, paths)).state.param_states)
    joined = self._join_slots(optimizer.target, slots)
    return optimizer.replace(
      target=param_logical_axes, state=_base.OptimizerState(None, joined)
    )


class Subset(MultiOptimizer):
  """One optimizer for some of the parameters. Its name and slot paths stay."""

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

  def state_dict(
    self, target: PyTree, state: _base.OptimizerState
  ) -> dict[str, Any]:
    return self.sub_optimizers[0].state_dict(target, state)


def evaluation_params(
  optimizer_def: Any, params: PyTree, state: _base.OptimizerState
) -> PyTree:
  """The weights to evaluate, for any def, an `OptimizerDef` or not."""
  hook = getattr(optimizer_def, '_evaluation_params', None)
  return params if hook is None else hook(params, state)


def frozen_paths(optimizer_def: Any, params: PyTree) -> set[_trees.Names]:
  """The parameters that an optimizer never changes."""
  # `low_precision` keeps the optimizer that it wraps as `inner`.
  optimizer_def = getattr(optimizer_def, 'inner', optimizer_def)
  if not isinstance(optimizer_def, MultiOptimizer):
    return set()
  leaves = _trees.flatten(params)
  frozen = set(leaves)
  for member, paths in optimizer_def._assign(params):
    frozen -= paths.keys() - frozen_paths(member, _subtree(leaves, paths))
  return frozen


def _subtree(leaves: dict[_trees.Names, Any], paths: Paths) -> Any:
  if () in paths:
    return leaves[()]
  return traverse_util.unflatten_dict(
    {keys: leaves[names] for names, keys in paths.items()}
  )


def select(
  selector: Any, leaves: dict[_trees.Names, Any]
) -> list[_trees.Names]:
  """The paths that a regex, a traversal or a set of paths picks."""
  if isinstance(selector, frozenset):
    return [path for path in leaves if path in selector]
  if isinstance(selector, str | re.Pattern):
    return [path for path in leaves if re.fullmatch(selector, '/'.join(path))]
  # A traversal shows leaves but not their paths, so mark those that it visits.
  # It sees shapes alone, which are the same in every trace.
  stand_ins = {
    path: jax.ShapeDtypeStruct(x.shape, x.dtype) if _trees.is_array(x) else x
    for path, x in leaves.items()
  }
  mark = object()
  visited = selector.update(
    lambda x: jax.tree.map(lambda _: mark, x),
    _subtree(stand_ins, {n: n for n in leaves}),
  )
  return [path for path, x in _trees.flatten(visited).items() if x is mark]


def _narrow_extra_args(extra: Any, params: Any, paths: Paths) -> Any:
  """Restates a line search's arguments in terms of one member's parameters."""
  extra = dict(extra)
  if 'grad' in extra:
    extra['grad'] = _subtree(_trees.flatten(extra['grad']), paths)

  def narrowed(fn: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fn)  # optax reads the signature, to pass on arguments.
    def of_own(own: PyTree, *args: Any, **kwargs: Any) -> Any:
      every = _trees.map_with_names(_trees.flatten(own).get, params)
      return fn(every, *args, **kwargs)

    return of_own

  for name in extra.keys() & {'value_fn', 'obj_fn'}:
    extra[name] = extra[name] and narrowed(extra[name])
  return extra
