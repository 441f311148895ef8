"""Wraps an optimizer to store parameters and slots in low precision.

The update itself is always computed in float32.
"""

from collections.abc import Callable, Mapping
import copy
from typing import Any, Literal

from flax import struct
import jax
import jax.numpy as jnp
import optax

from trainstate._tree import _serialization
from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate.optimizers import _base
from trainstate.optimizers import _leaf_kinds
from trainstate.optimizers import _multi
from trainstate.optimizers import _refusals
from trainstate.optimizers import _rounding
from trainstate.optimizers import _slots

#: The key, among the slots of a state dict, of the float32 parameters.
MASTER = 'master_weights'


def low_precision(
  optimizer: _base.OptimizerDef,
  *,
  slots: Literal['bfloat16', 'int8'] | None = None,
  master_weights: bool = False,
) -> _base.OptimizerDef:
  """Makes an optimizer train bfloat16 parameters, and store smaller slots.

  The update is computed in float32 and written back by stochastic rounding, so
  that small updates count on average. The noise depends only on the step, the
  leaf's path and the element's global index: every mesh rounds alike, and a
  resumed run repeats an unbroken one. Parameters keep their dtypes.

  Two limits apply to restores. If `resize` lengthens the rows of an int8 slot
  that does not start at zero, such as Adagrad's, the new elements start at
  their row's largest value. And a `MultiOptimizer` of only `Adafactor`s has
  other slot paths once its members are wrapped, so wrap it as a whole.

  Args:
    optimizer: Any optimizer, such as `optimizers.adamw(1e-3)`.
    slots: How float slots of over 4,096 elements are stored: as `'bfloat16'`,
      as `'int8'` with a scale for each row, or by default in float32. A second
      copy of the weights, as schedule-free optimizers keep, never has fewer
      bits than the weights, and accumulated gradients stay in float32.
    master_weights: Keep a float32 copy of each low-precision parameter among
      the slots. The parameter is then that copy, rounded to nearest.

  Returns:
    An optimizer with the name and the hyperparameters of `optimizer`. Creating
    a state with it raises `ValueError` if rounding would break `optimizer`.

  Raises:
    TypeError: If `optimizer` is not an `OptimizerDef`.
    ValueError: If `slots` or `master_weights` has none of the values above.

  Examples:
    >>> import jax
    >>> import jax.numpy as jnp
    >>> from trainstate import TrainState, optimizers
    >>> adamw = optimizers.adamw(1e-4)
    >>> optimizer = optimizers.low_precision(adamw, slots='int8')
    >>> params = {'w': jnp.ones((512, 1024), jnp.bfloat16)}
    >>> state = TrainState.create(optimizer, {'params': params})
    >>> round(sum(x.nbytes for x in jax.tree.leaves(state)) / params['w'].size)
    4
    >>> state = state.apply_gradient(params)
    >>> round(float(state.params['w'].mean(dtype=jnp.float32)), 4)
    0.9999
  """
  if not isinstance(optimizer, _base.OptimizerDef):
    raise TypeError(
      f'Expected an optimizer def, got a {type(optimizer).__name__}. Call the '
      'factory, as in `optimizers.adamw(1e-3)`, or wrap an optax '
      'transformation in `optimizers.OptaxWrapper`.'
    )
  if slots not in (None, 'bfloat16', 'int8'):
    raise ValueError(f"`slots` is {slots!r}. Give None, 'bfloat16' or 'int8'.")
  if not isinstance(master_weights, bool):
    raise ValueError(
      f'`master_weights` is {master_weights!r}. Give True or False.'
    )
  if any(isinstance(x, LowPrecision) for x in _with_members(optimizer)):
    raise ValueError(
      f'{optimizer.name} is in `low_precision` already. Wrap either a whole '
      '`MultiOptimizer` or its members, and each only once.'
    )
  return LowPrecision(optimizer, slots, master_weights)


class WithMaster(struct.PyTreeNode):
  """An optimizer's slots, and float32 copies of low-precision parameters."""

  slots: PyTree
  master_weights: PyTree

  def _split_for_checkpoint(self) -> _serialization.Node:
    """Returns the node to serialise, with the master weights beside the slots.

    The slots then have the same checkpoint paths with and without master
    weights.
    """
    node = _serialization.split(self.slots)
    if node is None or MASTER in node.children:
      return _serialization.Node(vars(self), lambda new: WithMaster(**new))
    return _serialization.Node(
      {**node.children, MASTER: self.master_weights},
      lambda new: WithMaster(
        node.rebuild({key: new[key] for key in node.children}), new[MASTER]
      ),
    )


class LowPrecision(_base.OptimizerDef):
  """The optimizer that `low_precision` returns. See that function."""

  def __init__(
    self, inner: _base.OptimizerDef, slots: str | None, master_weights: bool
  ):
    self.inner, self.slots, self.master_weights = inner, slots, master_weights

  @property
  def hyper_params(self) -> Any:  # type: ignore[override]
    return self.inner.hyper_params

  @property
  def name(self) -> str:
    # A checkpoint moves between precisions, but not between optimizers.
    return self.inner.name

  @property
  def set_param_axes(self) -> Callable[[PyTree], None]:
    return self.inner.set_param_axes  # type: ignore[attr-defined]

  def _for_model(self, axes: _multi.ParamAxes) -> 'LowPrecision':
    """Returns this optimizer with the model's axis names passed to `inner`."""
    inner = _multi.for_model(self.inner, axes)
    if inner is self.inner:
      return self
    return LowPrecision(inner, self.slots, self.master_weights)

  def __copy__(self) -> 'LowPrecision':
    return LowPrecision(copy.copy(self.inner), self.slots, self.master_weights)

  def update_hyper_params(self, **hyper_param_overrides: Any) -> Any:
    return self.inner.update_hyper_params(**hyper_param_overrides)

  def state_dict(
    self, target: PyTree, state: _base.OptimizerState
  ) -> dict[str, Any]:
    return self.inner.state_dict(target, state)

  def restore_state(
    self,
    opt_target: PyTree,
    opt_state: _base.OptimizerState,
    state_dict: Mapping[str, Any],
  ) -> tuple[PyTree, _base.OptimizerState]:
    return self.inner.restore_state(opt_target, opt_state, state_dict)

  def _applied_rate(self, rate: Any, step: Any) -> Any:
    return self.inner._applied_rate(rate, step)

  def _update_applied(
    self, old_state: _base.OptimizerState, new_state: _base.OptimizerState
  ) -> bool | jax.Array:
    return self.inner._update_applied(
      split_masters(old_state)[0], split_masters(new_state)[0]
    )

  def _evaluation_params(
    self, params: PyTree, state: _base.OptimizerState
  ) -> PyTree:
    # This reads only copies of the weights, which are never stored as int8.
    return self.inner._evaluation_params(params, split_masters(state)[0])

  def init_state(self, params: PyTree) -> _base.OptimizerState:
    full = _to_float32(params, {})
    state = self.inner.init_state(full)
    frozen = _multi.frozen_paths(self.inner, params)
    trained = {
      n: x for n, x in _trees.flatten(params).items() if n not in frozen
    }
    low = {n for n, x in trained.items() if _leaf_kinds.is_low_precision(x)}
    _refusals.check(
      state,
      lambda: _slots.declare(self.inner, full),
      low_precision_params=bool(low),
      slot_format=self.slots,
      master_weights=self.master_weights,
    )
    slots = self._to_storage_format(state.param_states, full, trained)
    if self.master_weights and low:
      masters = _trees.map_with_names(
        lambda n, x: x.copy() if n in low else optax.MaskedNode(), full
      )
      slots = WithMaster(slots, masters)
    return state.replace(param_states=slots)

  def _to_storage_format(
    self, slots: PyTree, full: PyTree, trained: Mapping[_trees.Names, Any]
  ) -> PyTree:
    """Casts or quantises freshly initialised slots to their storage format.

    Later steps keep each slot in the format that it gets here.
    """
    if self.slots is None:
      return slots
    declared = _slots.declare(self.inner, full)
    starts = _slots.starts(self.inner, full)

    def stored(names: _trees.Names, x: Any) -> Any:
      if not _leaf_kinds.is_float(x) or jnp.size(x) <= _rounding.SMALL:
        return x
      path = ('param_states', *names)
      kind, parameter, *_ = declared[path]
      # Rounding at every microbatch would add up to a wrong gradient.
      if kind == _slots.Kind.ACCUMULATOR:
        return x
      if kind == _slots.Kind.WEIGHTS or starts[path].reads_params:
        param = trained.get(parameter) if parameter is not None else None
        exact = param is not None and jnp.result_type(param) == jnp.bfloat16
        return (
          x.astype(jnp.bfloat16) if exact and not self.master_weights else x
        )
      if self.slots == 'bfloat16':
        return x.astype(jnp.bfloat16)
      return _rounding.to_int8(x.astype(jnp.float32))

    return _trees.map_with_names(stored, slots)

  def apply_gradient(
    self,
    hyper_params: Any,
    params: PyTree,
    state: _base.OptimizerState,
    grads: PyTree,
  ) -> tuple[PyTree, _base.OptimizerState]:
    stored, masters = split_masters(state)
    full, slots = _to_float32(params, masters), stored.param_states
    if self.slots:
      like = jax.eval_shape(self.inner.init_state, full).param_states
      slots = _from_storage_format(slots, like)
    stepped, new_state = self.inner.apply_gradient(
      hyper_params,
      full,
      stored.replace(param_states=slots),
      _to_float32(grads, {}),
    )
    before, after = _trees.flatten(full), _trees.flatten(stepped)

    def new_param(names: _trees.Names, x: Any) -> Any:
      if after[names] is before[names]:  # Frozen.
        return x
      if names in masters:
        return after[names].astype(x.dtype)
      return _rounded(after[names], x, state.step, ('target', *names))

    new_params = _trees.map_with_names(new_param, params)
    slots, step = new_state.param_states, state.step
    if self.slots == 'int8':
      written = _trees.flatten(new_params)
      changed = [written[n] for n in written if after[n] is not before[n]]
      step = _rounding.step_after(changed, step)
    if self.slots:
      forms = _trees.flatten(stored.param_states, is_leaf=_is_int8)
      slots = _trees.map_with_names(
        lambda names, x: _rounded(x, forms[names], step, names), slots
      )
    if masters:
      like = state.param_states.master_weights
      slots = WithMaster(slots, _trees.map_with_names(after.get, like))
    return new_params, new_state.replace(param_states=slots)

  def derive_logical_axes(
    self, optimizer: _base.Optimizer, param_logical_axes: PyTree
  ) -> _base.Optimizer:
    stored, masters = split_masters(optimizer.state)
    full = jax.eval_shape(lambda x: _to_float32(x, {}), optimizer.target)
    slots = jax.tree.map(
      lambda x: x.int8_codes if _is_int8(x) else x,
      stored.param_states,
      is_leaf=_is_int8,
    )
    inner = _base.Optimizer(
      self.inner, stored.replace(param_states=slots), full
    )
    axes = _base.axes_method(self.inner)(inner, param_logical_axes).state
    table = _trees.flatten_specs(axes.param_states)

    def of_slot(path: Any, x: Any) -> Any:
      found = _trees.find_prefix(table, _trees.names_of(path))
      spec = None if found is None else table[found]
      return _int8_axes(x, spec) if _is_int8(x) else spec

    specs = jax.tree.map_with_path(
      of_slot, stored.param_states, is_leaf=_is_int8
    )
    if masters:
      of_params = _trees.flatten_specs(param_logical_axes)
      like = optimizer.state.param_states.master_weights
      specs = WithMaster(
        specs, _trees.map_with_names(lambda names, _: of_params[names], like)
      )
    return optimizer.replace(
      target=param_logical_axes, state=axes.replace(param_states=specs)
    )


def _with_members(optimizer: _base.OptimizerDef) -> list[_base.OptimizerDef]:
  """Returns a list of the optimizer and all its members, at any depth."""
  members = getattr(optimizer, 'sub_optimizers', ())
  return [optimizer, *(x for member in members for x in _with_members(member))]


def _is_int8(x: Any) -> bool:
  return isinstance(x, _rounding.Int8)


def _int8_axes(slot: _rounding.Int8, spec: Any) -> _rounding.Int8:
  """Returns the `PartitionSpec`s of an int8 slot's codes and of its scales.

  `spec` is the one that the slot would have as a float array.
  """
  if spec is None:
    return _rounding.Int8(None, None)
  row = _rounding.row_axis(slot.int8_codes.shape)
  names = [None if dim == row else name for dim, name in enumerate(spec)]
  return _rounding.Int8(spec, jax.sharding.PartitionSpec(*names))


def split_masters(
  state: _base.OptimizerState,
) -> tuple[_base.OptimizerState, dict[_trees.Names, Any]]:
  """Separates a state into the inner optimizer's and the master weights.

  The slots stay in their storage format. The master weights are keyed by path,
  and are empty if there are none.
  """
  slots = state.param_states
  if not isinstance(slots, WithMaster):
    return state, {}
  masters = _trees.flatten(slots.master_weights)
  return state.replace(param_states=slots.slots), masters


def _to_float32(tree: PyTree, masters: Mapping[_trees.Names, Any]) -> PyTree:
  """Casts the low-precision floats of a tree to float32.

  A leaf that has a master weight in `masters` is replaced by that instead.
  """

  def upcast(names: _trees.Names, x: Any) -> Any:
    if not _leaf_kinds.is_low_precision(x):
      return x
    full = jnp.asarray(x, jnp.float32)
    if names not in masters:
      return full
    # A parameter that differs from its rounded master was set from outside, as
    # by `replace_params`, and is used instead. We compare bits, because XLA may
    # skip the rounding in a comparison of floats.
    master = masters[names]
    bits = jnp.dtype(f'uint{8 * x.dtype.itemsize}')
    return jnp.where(
      master.astype(x.dtype).view(bits) == x.view(bits), master, full
    )

  return _trees.map_with_names(upcast, tree)


def _from_storage_format(slots: PyTree, like: PyTree) -> PyTree:
  """Converts stored slots back to the dtypes that the inner optimizer uses.

  int8 slots are dequantised. `like` has the dtypes.
  """
  dtypes = {names: x.dtype for names, x in _trees.flatten(like).items()}

  def upcast(path: Any, x: Any) -> Any:
    dtype = dtypes.get(_trees.names_of(path), jnp.float32)
    if _is_int8(x):
      return _rounding.from_int8(x.int8_codes, x.int8_scales).astype(dtype)
    return x.astype(dtype) if _leaf_kinds.is_low_precision(x) else x

  return jax.tree.map_with_path(upcast, slots, is_leaf=_is_int8)


def _rounded(x: Any, like: Any, step: jax.Array, names: _trees.Names) -> Any:
  """Rounds `x` stochastically to the dtype of `like`, which may be `Int8`.

  The noise depends on `step` and on the path `names`. If `like` is in full
  precision, `x` is returned unchanged.
  """
  if not (_is_int8(like) or _leaf_kinds.is_low_precision(like)):
    return x
  x = jnp.asarray(x, jnp.float32)
  bits = _rounding.noise(step, '/'.join(names), x.shape)
  if _is_int8(like):
    return _rounding.to_int8(x, bits)
  return _rounding.to_float(x, like.dtype, bits)
