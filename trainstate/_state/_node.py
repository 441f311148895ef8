"""Makes a state class a frozen dataclass and a pytree that is cheap to pass."""

import dataclasses
import inspect
import operator
import re
from typing import Any

from flax import core
import jax

from trainstate._tree import _serialization
from trainstate._tree import _static

AXES_FIELDS = ('params_axes', 'flax_mutables_axes')
_MAPPINGS = (dict, core.FrozenDict)


class _Axes:
  """Wraps a whole tree of axis names as one pytree node without leaves.

  jit flattens and compares its arguments on every call, and a node for each
  parameter would double that cost. The wrapper is a child of the state and not
  its static data, so that a state of specs can have `None` in its place.
  """

  __slots__ = ('tree',)

  def __init__(self, tree: Any):
    self.tree = tree

  def __eq__(self, other: object) -> bool:
    return isinstance(other, _Axes) and (
      self.tree is other.tree or self.tree == other.tree
    )

  def __hash__(self) -> int:
    return 0

  def __repr__(self) -> str:
    return '<axis names>'


jax.tree_util.register_static(_Axes)


def may_hold_model(field: dataclasses.Field) -> bool:
  """Returns whether a state's field may hold static leaves, like functions."""
  is_internal = field.name in ('_optimizer', *AXES_FIELDS)
  return not (is_internal or _serialization.is_static_field(field))


def _allow_required_fields(cls: Any) -> None:
  """Makes each new field without a default keyword-only.

  A dataclass would refuse it, since the inherited fields have defaults.
  """
  for name, annotation in inspect.get_annotations(cls).items():
    inherited = name in cls.__dataclass_fields__
    if inherited or re.search('ClassVar|KW_ONLY', str(annotation)):
      continue
    field = getattr(cls, name, dataclasses.field())
    if isinstance(field, dataclasses.Field) and (
      field.default is field.default_factory is dataclasses.MISSING
    ):
      field.kw_only = True
      setattr(cls, name, field)


def register(cls: Any, kw_only: bool) -> None:
  """Turns `cls` into a dataclass and registers it with JAX."""
  if dataclasses.is_dataclass(cls):
    _allow_required_fields(cls)
  dataclasses.dataclass(frozen=True, repr=False, kw_only=kw_only)(cls)
  # Tells `flax.struct.dataclass`, with which users may decorate a subclass,
  # that its work is done.
  cls._flax_dataclass = True

  fields = dataclasses.fields(cls)
  static = [f.name for f in fields if _serialization.is_static_field(f)]
  dynamic = [f.name for f in fields if f.name not in static]
  axes = [dynamic.index(name) for name in AXES_FIELDS]
  keys = [jax.tree_util.GetAttrKey(name) for name in dynamic]
  get_children = operator.attrgetter(*dynamic)

  def flatten(state: Any) -> tuple[list[Any], tuple[Any, ...]]:
    children = list(get_children(state))
    for i in axes:
      # Not just `is not None`: JAX puts stand-ins for `None` into its trees.
      if isinstance(children[i], _MAPPINGS):
        children[i] = _Axes(children[i])
    if (leaves := state._static_leaves) is not None:
      for i, name in enumerate(dynamic):
        children[i] = _static.removed(children[i], leaves.tables.get(name, {}))
    return children, tuple([getattr(state, name) for name in static])

  def flatten_with_keys(state: Any) -> tuple[list[Any], tuple[Any, ...]]:
    children, aux = flatten(state)
    return list(zip(keys, children)), aux

  def unflatten(aux: tuple[Any, ...], children: Any) -> Any:
    state = object.__new__(cls)
    values = state.__dict__
    values.update(zip(dynamic, children))
    values.update(zip(static, aux))
    for name in AXES_FIELDS:
      if type(values[name]) is _Axes:
        values[name] = values[name].tree
    if (leaves := state._static_leaves) is not None:
      for name in leaves.tables.keys() & dynamic:
        values[name] = _static.inserted(values[name], leaves.tables[name])
    return state

  jax.tree_util.register_pytree_with_keys(
    cls, flatten_with_keys, unflatten, flatten
  )
