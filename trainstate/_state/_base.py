"""What the training state and the inference state share."""

from collections.abc import Iterable, Mapping
import dataclasses
import typing
from typing import Any, Self

from flax import core
from flax import serialization as flax_serialization
from flax import struct

from trainstate._flax import _module
from trainstate._flax import _nnx
from trainstate._flax import _variables
from trainstate._flax import _writes
from trainstate._state import _gradients
from trainstate._state import _interface
from trainstate._state import _logical_axes
from trainstate._state import _node
from trainstate._state import _summary
from trainstate._tree import _serialization
from trainstate._tree import _state_dicts
from trainstate._tree import _static
from trainstate._tree._types import PyTree

if typing.TYPE_CHECKING:
  from flax import nnx

#: The empty mapping that a state has in place of mutables or extras.
EMPTY_DICT: core.FrozenDict = core.freeze({})


def static_field() -> Any:
  """Returns a static, keyword-only dataclass field that defaults to `None`."""
  return struct.field(pytree_node=False, default=None, kw_only=True)


@typing.dataclass_transform(
  frozen_default=True, field_specifiers=(dataclasses.field, struct.field)
)
class StateBase(_interface.Interface):
  """The base of all built-in states. It makes them dataclasses and pytrees."""

  def __init_subclass__(cls, kw_only: bool = False, **kwargs: Any):
    super().__init_subclass__(**kwargs)
    _node.register(cls, kw_only)
    flax_serialization.register_serialization_state(
      cls, lambda x: x.state_dict(), lambda x, state: x.restore_state(state)
    )

  if typing.TYPE_CHECKING:
    __dataclass_fields__: typing.ClassVar[dict[str, Any]]

    @property
    def params_axes(self) -> PyTree: ...
    @property
    def flax_mutables_axes(self) -> PyTree: ...
    @property
    def extras(self) -> Mapping[str, PyTree]: ...
    @property
    def _graph(self) -> _module.Graph | None: ...
    @property
    def _static_leaves(self) -> _static.Leaves | None: ...
    @property
    def _optimizer(self) -> Any: ...

  @property
  def _static_params(self) -> _static.Table:
    """Returns the static leaves among the parameters, by path."""
    return _static.table_of(self._static_leaves, 'params')

  @classmethod
  def _of_model(
    cls,
    *first: Any,
    model: Any,
    read: _variables.Variables,
    extras: Mapping[str, PyTree] | None,
    fields: Mapping[str, Any],
  ) -> Self:
    """Builds a state from a model's variables, and shards it if it has names.

    `first` has the values of the fields that come before `params_axes`, and
    `fields` those of the fields that a subclass adds.
    """
    if _nnx.is_module(model):
      fields = {**fields, '_graph': _module.Graph(model)}
      _writes.hand_out(read.params)
    mutables = read.mutables or EMPTY_DICT
    rest = read.params_axes, mutables, read.mutables_axes, dict(extras or {})
    if read.static:
      leaves = _static.Leaves({'params': read.static})
      fields = {**fields, '_static_leaves': leaves}
    state = cls(*first, *rest, **fields)  # type: ignore[call-arg]
    return _logical_axes.placed(state._with_static_leaves(vars(state)))

  def _with_static_leaves(self, changed: Iterable[str]) -> Self:
    """Returns the state with its record of static leaves brought up to date.

    `changed` has the names of the fields that have new values.
    """
    known = self.__dataclass_fields__
    fields = {
      name: getattr(self, name)
      for name in changed
      if name in known and _node.may_hold_model(known[name])
    }
    leaves = _static.updated(self._static_leaves, fields)
    if leaves is None and self._static_leaves is None:
      return self
    for name, tree in fields.items():
      fields[name] = _static.inserted(tree, _static.table_of(leaves, name))
    return dataclasses.replace(self, _static_leaves=leaves, **fields)

  def replace(self, **changes: Any) -> Self:
    """Swaps fields, as `dataclasses.replace` does.

    Args:
      **changes: New values, by the field's name.

    Returns:
      A changed copy of the state.
    """
    return dataclasses.replace(self, **changes)._with_static_leaves(changes)

  def replace_flax_mutables(self, flax_mutables: PyTree) -> Self:
    _writes.warn_if_written(getattr(self, 'params', None), flax_mutables)
    state, graph = self, self._graph
    if graph is not None and _variables.is_nnx(flax_mutables):
      flax_mutables = graph.without_new_intermediates(flax_mutables)
      if _nnx.is_module(flax_mutables) and graph.differs(flax_mutables):
        state = self.replace(  # As after `init_cache`.
          _graph=_module.Graph(flax_mutables),
          flax_mutables_axes=_variables.read(flax_mutables).mutables_axes,
        )
    new = _variables.plain_mutables(flax_mutables, self.flax_mutables)
    return state.replace(flax_mutables=new)

  def replace_extras(self, **values: PyTree) -> Self:
    """Adds or swaps extras.

    Args:
      **values: Any pytrees, by name.

    Returns:
      A changed copy of the state.
    """
    extras = {**self.extras, **values}
    frozen = isinstance(self.extras, core.FrozenDict)
    return self.replace(extras=core.freeze(extras) if frozen else extras)

  def variables(self, params: PyTree = None) -> dict[str, PyTree]:
    """Gives the variables for a Linen model's `apply`.

    Args:
      params: Parameters to use in place of the state's. Frozen ones may be left
        out.

    Returns:
      The parameters and the mutable collections, by collection.
    """
    if params is None:
      return {'params': self.params, **self.flax_mutables}
    optimizer = getattr(self, '_optimizer', None)
    params = _gradients.with_frozen(params, optimizer, lambda param: param)
    params = _static.inserted(params, self._static_params)
    return {'params': params, **self.flax_mutables}

  def to_module(self, params: PyTree = None) -> 'nnx.Module':
    """Gives back the NNX module that the state was made from.

    Args:
      params: Parameters to use in place of the state's. Frozen ones may be left
        out.

    Returns:
      A new module that holds the state's arrays. Changing it, as a call or
      `eval()` does, leaves the state as it is.

    Raises:
      ValueError: If the state was not made from a module, or lacks one of its
        variables.

    Examples:
      >>> from flax import nnx
      >>> from trainstate import TrainState
      >>> state = TrainState.create(None, nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
      >>> state.to_module().kernel.shape
      (2, 3)
    """
    if self._graph is None:
      raise ValueError(
        'This state was not made from an NNX module. Pass the module itself to '
        '`TrainState.create`; or use `variables` for Linen, and `to_nnx` for '
        'an `nnx.State`.'
      )
    params = None if params is None else self._plain_params(params)
    variables = self.variables(params)
    _writes.hand_out(variables['params'])
    return self._graph.build(variables)

  def to_nnx(self, like: 'nnx.State', params: PyTree = None) -> 'nnx.State':
    """Gives an `nnx.State` for `nnx.merge`. See also `to_module`.

    Args:
      like: The model's NNX state, abstract or not. It supplies the types and
        the metadata of the variables.
      params: Parameters to use in place of the state's.

    Returns:
      `like`, holding the state's arrays.

    Raises:
      TypeError: If `like` is no `nnx.State`.
      ValueError: If the state lacks one of its variables.
    """
    variables = self.variables(params)
    _writes.hand_out(variables['params'])
    return _variables.fill_nnx(like, variables)

  def _is_nnx_form(self, tree: PyTree) -> bool:
    """Returns whether `tree` is an NNX object, although `params` is not."""
    return _variables.is_nnx(tree) and not _variables.is_nnx(self.params)

  def _plain_params(self, params: PyTree) -> PyTree:
    """Converts parameters in any accepted form to the form of `self.params`."""
    if self._is_nnx_form(params):
      params = _variables.plain_collections(params).get('params', {})
    like = getattr(self, 'params', None)
    if self._static_params and isinstance(params, Mapping):
      table = self._static_params.items()  # A state dict has no functions.
      functions = {names: x for names, x in table if _static.is_function(x)}
      like = _static.removed(like, functions)
    params = _variables.with_keys_of(like, _variables.unbox(params))
    if self._graph is not None:
      self._graph.check_ties({**self.flax_mutables, 'params': params})
    return params

  def _plain_gradients(self, grads: PyTree) -> tuple[PyTree, PyTree]:
    """Converts gradients in any accepted form to one for each parameter.

    The second result has the next values of Flax's fp8 scales, or is `None`.
    """
    if _variables.is_nnx(grads) and not self._is_nnx_form(grads):
      return grads, None
    grads, overwritten = _variables.split_gradients(grads)
    grads = _gradients.without_static(grads, self._static_params)
    return _gradients.with_frozen(grads, self._optimizer), overwritten

  def _own_fields(self) -> dict[str, PyTree]:
    """Returns the values of the non-static fields that a subclass added."""
    # The library's own class is the last child of `StateBase` in the MRO.
    built_in = [c for c in type(self).__mro__ if StateBase in c.__bases__][-1]
    return {
      field.name: getattr(self, field.name)
      for field in dataclasses.fields(self)
      if field.name not in built_in.__dataclass_fields__  # type: ignore[attr-defined]
      and not _serialization.is_static_field(field)
    }

  def _side_parts(self) -> dict[str, PyTree]:
    """Returns the mutables, extras and subclass fields that are not empty.

    They are stored beside `target` and `state`, under the same keys as here.
    """
    fields = {
      name: value
      for name, value in self._own_fields().items()
      if _serialization.is_stored_field(self.__dataclass_fields__[name])
    }
    parts = dict(
      flax_mutables=self.flax_mutables, extras=self.extras, fields=fields
    )
    return {name: part for name, part in parts.items() if part}

  def _restore_containers(self, state_dict: Mapping[str, Any]) -> Self:
    """Restores from a state dict, and keeps the parameters' container types."""
    return self.restore_state(state_dict)

  def _split_for_checkpoint(self) -> _serialization.Node:
    """Returns the parts that a checkpoint stores, and how to rebuild the state.

    Unlike `state_dict` and `restore_state`, this keeps the type of every
    container.
    """
    own = _logical_axes.with_shardings(self)
    side = own._side_parts()

    def rebuild(new: dict[str, Any]) -> Any:
      state_dict = {**new, **_state_dicts.to_state_dict(side)}
      return own._restore_containers(state_dict).replace(
        flax_mutables=new.get('flax_mutables', own.flax_mutables),
        extras=new.get('extras', own.extras),
        **new.get('fields', {}),
      )

    return _serialization.Node({**own.state_dict(), **side}, rebuild)

  def __repr__(self) -> str:
    try:
      parts = [f'step={_summary.describe_step(self.step)}']
      trees = {'params': self.params}
      if hasattr(self, '_optimizer'):
        parts.append(f'optimizer={self._optimizer.optimizer_def.name}')
        trees['param_states'] = self.param_states
      trees.update(self._side_parts())
    except AttributeError:  # Constructors accept stand-ins for the optimizer.
      return f'{type(self).__name__}(...)'
    parts += [f'{k}={_summary.describe_tree(v)}' for k, v in trees.items()]
    return f'{type(self).__name__}({", ".join(parts)})'
