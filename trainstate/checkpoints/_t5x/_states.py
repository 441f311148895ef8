"""Dtypes, fallbacks and transformation functions, as T5X applies them."""

from collections.abc import Mapping, Sequence
import dataclasses
import re
from typing import Any, Protocol

import jax
import numpy as np

from trainstate import _serialization
from trainstate import _trees
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._mapping import _rules
from trainstate.checkpoints._restore import _read
from trainstate.checkpoints._restore import _restore


class SaveStateTransformationFn(Protocol):
  """Changes a state dict, and the tree that describes it, before a save."""

  def __call__(
    self, state_dict: Any, parameter_infos: Any
  ) -> tuple[Any, Any]: ...


class RestoreStateTransformationFn(Protocol):
  """Changes a checkpoint's state dict, so that it fits the target's."""

  def __call__(
    self, state_dict: Any, target_state_dict: Any, *, is_resuming: bool = False
  ) -> Any: ...


@dataclasses.dataclass(frozen=True)
class _ParameterInfo:
  name: str
  shape: tuple[int, ...]


def refuse_lazy(lazy_parameters: bool) -> None:
  if lazy_parameters:
    raise _errors.CheckpointError(
      'Lazy arrays are not supported. To read only some leaves, use '
      '`checkpoints.load(path, select=...)`.'
    )


def cast_floats(params: Any, dtype: Any) -> Any:
  def cast(x: Any) -> Any:
    if dtype is None or not (_trees.is_array(x) and _leaves.is_float(x.dtype)):
      return x
    if isinstance(x, jax.ShapeDtypeStruct):
      return x.update(dtype=np.dtype(dtype))
    return x.astype(dtype)

  return jax.tree.map(cast, params)


def to_save(
  state: Any, dtype: Any, functions: Sequence[SaveStateTransformationFn]
) -> Any:
  if dtype is not None:
    state = state.replace_params(cast_floats(state.params, dtype))
  if not functions:
    return state
  tree = state.state_dict()
  infos = _trees.map_with_names(
    lambda names, x: _ParameterInfo('/'.join(names), _trees.shape_of(x)), tree
  )
  for function in functions:
    tree, infos = function(tree, infos)
  return tree


class Template:
  """The form of a state, without its data, and restores into that form."""

  def __init__(self, state: Any, partitioner: Any, dtype: Any):
    flat = _serialization.FlatTree(state)
    state = flat.rebuild(
      {
        path: jax.ShapeDtypeStruct(
          x.shape, x.dtype, weak_type=getattr(x, 'weak_type', False)
        )
        for path, (_, _, x, _) in flat.entries.items()
        if _trees.is_array(x)
      }
    )
    self._state = state.replace_params(cast_floats(state.params, dtype))
    self._partitioner, self._dtype = partitioner, dtype

  def _target(self) -> Any:
    def on_host(x: Any) -> Any:
      if not isinstance(x, jax.ShapeDtypeStruct) or _trees.is_key(x):
        return x
      return np.broadcast_to(np.zeros((), x.dtype), x.shape)

    def on_devices(x: Any, sharding: Any) -> Any:
      if not isinstance(x, jax.ShapeDtypeStruct):
        return x
      held = (
        _trees.is_key(x) or jax.dtypes.canonicalize_dtype(x.dtype) == x.dtype
      )
      return x.update(sharding=sharding) if held else on_host(x)

    if self._partitioner is None or not self._partitioner.params_on_devices:
      return jax.tree.map(on_host, self._state)
    shardings = self._partitioner.get_shardings(self._state)
    return jax.tree.map(on_devices, self._state, shardings)

  def restore(
    self,
    path: Any,
    step: int | None,
    functions: Sequence[RestoreStateTransformationFn],
    fallback_state: Mapping[str, Any] | None,
    iterator: Any,
    options: Mapping[str, Any],
  ) -> Any:
    target = _serialization.FlatTree(self._target())
    given = _serialization.FlatTree(fallback_state).entries
    spare = {p: given[p].value for p in given if p in target.entries}
    rules = _rules.Rules(**options)
    rules.cast |= self._dtype is not None
    rules.stored_param_dtypes = not rules.cast
    if spare:
      rules.missing.append(re.compile('|'.join(map(re.escape, spare))))

    def materialize(replaced: set[str]) -> Any:
      shapes = _serialization.FlatTree(self._state).entries
      return target.rebuild(
        {
          path: _placed(path, spare.get(path, shapes[path].value), entry.value)
          for path, entry in target.entries.items()
          if path not in replaced and not entry.is_empty
        }
      )

    restorer = _restore.Restorer(
      target.rebuild({}), rules, iterator, materialize
    )

    def use(source: _source.Source) -> Any:
      if functions:
        tree = restorer.group.each(lambda: _read.state_dict(source))
        for function in functions:
          tree = function(tree, self._state.state_dict())
        stored, source = source, _source.MemorySource(source.path, tree)
        source.iterators = stored.iterators
      return restorer.from_source(source).state

    return _read.with_checkpoint(path, step, use, restorer.group)


def _placed(path: str, value: Any, like: Any) -> Any:
  """A fallback value in the shape, dtype and sharding of the target's."""
  if isinstance(value, jax.ShapeDtypeStruct) or not _trees.is_array(like):
    return value
  if _trees.shape_of(value) != like.shape:
    raise _errors.CheckpointError(
      f'`fallback_state` gives `{path}` the shape {_trees.shape_of(value)}, '
      f'but the state has {like.shape}.'
    )
  if not _trees.is_key(like) and getattr(value, 'dtype', None) != like.dtype:
    value = _leaves.cast(path, np.asarray(value), like.dtype)
  if isinstance(like, np.ndarray):
    return np.asarray(value)
  return jax.device_put(value, like.sharding)
