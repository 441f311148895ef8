"""Restores a checkpoint with T5X's dtypes, functions and fallback state."""

from collections.abc import Mapping
import re
from typing import Any
import warnings

from etils import epath
import jax
import numpy as np

from trainstate._tree import _serialization
from trainstate._tree import _trees
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._mapping import _rules
from trainstate.checkpoints._restore import _read
from trainstate.checkpoints._restore import _restore
from trainstate.checkpoints._t5x import _lazy
from trainstate.checkpoints._t5x import _positions
from trainstate.checkpoints._t5x import _transformations


def abstract(state: Any) -> Any:
  """Returns a state with the shapes and dtypes of this one, and no data."""
  flat = _serialization.FlatTree(state)
  return flat.rebuild(
    {
      path: jax.ShapeDtypeStruct(
        x.shape, x.dtype, weak_type=getattr(x, 'weak_type', False)
      )
      for path, (_, _, x, _) in flat.entries.items()
      if _trees.is_array(x)
    }
  )


class Template:
  """Restores checkpoints into the structure of an abstract state."""

  def __init__(self, state: Any, partitioner: Any, dtype: Any):
    params = _transformations.cast_floats(state.params, dtype)
    self._state = state.replace_params(params)
    self._partitioner, self._dtype = partitioner, dtype

  @property
  def is_on_devices(self) -> bool:
    """Whether states are restored onto the mesh, and not onto the host."""
    return self._partitioner is not None and self._partitioner.params_on_devices

  def _target(self, lazy: bool) -> Any:
    """Returns the abstract state, with leaves that say where arrays go.

    A leaf with a sharding is restored onto devices, and a NumPy leaf onto the
    host. A 64-bit leaf stays on the host, unless JAX's 64-bit mode is on.
    """

    def on_host(x: Any) -> Any:
      if not isinstance(x, jax.ShapeDtypeStruct) or _trees.is_key(x):
        return x
      return np.broadcast_to(np.zeros((), x.dtype), x.shape)

    def on_devices(x: Any, sharding: Any) -> Any:
      if not isinstance(x, jax.ShapeDtypeStruct):
        return x
      fits_jax = (
        _trees.is_key(x) or jax.dtypes.canonicalize_dtype(x.dtype) == x.dtype
      )
      return x.update(sharding=sharding) if fits_jax else on_host(x)

    if lazy or not self.is_on_devices:
      return jax.tree.map(on_host, self._state)
    shardings = self._partitioner.get_shardings(self._state)
    return jax.tree.map(on_devices, self._state, shardings)

  def _restorer(
    self,
    options: Mapping[str, Any],
    fallback_state: Mapping[str, Any] | None,
    iterator: Any,
    lazy: bool,
  ) -> _restore.Restorer:
    """Returns a restorer that fills missing leaves from `fallback_state`."""
    target = _serialization.FlatTree(self._target(lazy))
    given = _serialization.FlatTree(fallback_state).entries
    fallback = {p: given[p].value for p in given if p in target.entries}
    rules = _rules.Rules(**options)
    rules.cast |= self._dtype is not None
    rules.stored_param_dtypes = not rules.cast
    if fallback:
      rules.missing.append(re.compile('|'.join(map(re.escape, fallback))))

    def materialize(replaced: set[str]) -> Any:
      shapes = _serialization.FlatTree(self._state).entries
      return target.rebuild(
        {
          path: _placed(
            path, fallback.get(path, shapes[path].value), entry.value
          )
          for path, entry in target.entries.items()
          if path not in replaced and not entry.is_empty
        }
      )

    defer = _lazy.deferred if lazy else None
    return _restore.Restorer(
      target.rebuild({}), rules, iterator, materialize, defer=defer
    )

  def restore(
    self,
    path: epath.PathLike,
    step: int | None,
    functions: _transformations.RestoreFns,
    fallback_state: Mapping[str, Any] | None,
    lazy: bool,
    iterator: Any,
    options: Mapping[str, Any],
  ) -> Any:
    """Restores a checkpoint. `Checkpointer.restore` describes the arguments."""
    functions = _transformations.without_redundant_maps(
      functions or (), options.get('assignment_map')
    )
    # An empty map with a fallback loads what matches, and ignores the rest.
    only_matches = (
      fallback_state is not None
      and functions == [_transformations.ApplyAssignmentMap(())]
      and not options
    )
    if only_matches:
      functions.append(_transformations.drop_unused)
    if (rules := _transformations.as_rules(functions, options)) is not None:
      functions, options = [], rules
    restorer = self._restorer(options, fallback_state, iterator, lazy)

    def use(source: _source.Source) -> _restore.Restored:
      if iterator is not None and source.format != 'trainstate':
        restorer.group.each(
          lambda: _positions.attach_t5x_files(source, self._partitioner)
        )
      if functions:
        load = _lazy.state_dict if lazy else _read.state_dict
        tree = restorer.group.each(lambda: load(source))
        for function in functions:
          tree = function(tree, self._state.state_dict())
        stored, source = source, _lazy.TreeSource(source.path, tree)
        source.iterators, source.left_out = stored.iterators, stored.left_out
        source.iterator_folder = stored.iterator_folder
      return restorer.from_source(source)

    result = _read.with_checkpoint(path, step, use, restorer.group)
    if only_matches:
      _warn_of_unread(result)
    return jax.tree.map(_lazy.wrap, result.state) if lazy else result.state


def _warn_of_unread(result: _restore.Restored) -> None:
  """Warns if the checkpoint has parameters that the state does not."""
  if unread := [p for p in result.report.dropped if p.startswith('target/')]:
    warnings.warn(
      f'{len(unread)} parameters in {result.path}, such as `{unread[0]}`, are '
      'not in the state, and are left unread. Map them to its paths with '
      '`assignment_map`, or set strict=False if this is intended.',
      stacklevel=2,
    )


def _placed(path: str, value: Any, like: Any) -> Any:
  """Checks a fallback value's shape, then casts and shards it as `like`."""
  if isinstance(value, jax.ShapeDtypeStruct) or not _trees.is_array(like):
    return value
  if _trees.shape_of(value) != like.shape:
    raise _errors.CheckpointError(
      f'`fallback_state` gives `{path}` the shape {_trees.shape_of(value)}, '
      f'but the state has {like.shape}.'
    )
  if not _trees.is_key(like) and getattr(value, 'dtype', None) != like.dtype:
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
      value = value.astype(like.dtype)  # It spans hosts, so cast it on devices.
    else:
      value = _leaves.cast(path, np.asarray(value), like.dtype)
  if isinstance(like, np.ndarray):
    return np.asarray(value)
  return jax.device_put(value, like.sharding)
