"""Does what `export` and `restore` do with a weight map, but on the devices.

Both directions take the feeds that those functions would read, so the rules
and the errors are the same.
"""

from collections.abc import Mapping
from typing import Any

from etils import epath
import jax

from trainstate._tree import _serialization
from trainstate._tree import _shardings
from trainstate._tree import _trees
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _live
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._mapping import _evaluation
from trainstate.checkpoints._mapping import _feeds
from trainstate.checkpoints._mapping import _on_device
from trainstate.checkpoints._mapping import _plan
from trainstate.checkpoints._mapping import _rules
from trainstate.checkpoints._mapping import _table
from trainstate.checkpoints._mapping import _weight_map
from trainstate.checkpoints._restore import _restore
from trainstate.checkpoints._restore import _slot_checks
from trainstate.checkpoints._restore import _targets


def to_stored(
  table: _table.WeightMap,
  state: Any,
  dtype: jax.typing.DTypeLike | None,
  allow_unused: _patterns.Patterns,
) -> dict[str, jax.Array]:
  """Implements `WeightMap.to_stored`, which documents the arguments."""
  source = _source.Source(epath.Path('the state'))
  with _errors.translated('read', source.path):
    flat = _serialization.FlatTree(_evaluation.of_tree(state))
    source.entries = _live.leaves(flat, flat.entries, axes=False)
  floats = _leaves.float_type(dtype)
  feeds = _weight_map.exported(source, table, allow_unused, floats)
  results = _compute(table, feeds, flat.entries, {})
  return {name: results[name] for name in feeds}


def from_stored(
  table: _table.WeightMap, tensors: Any, state: Any, **options: Any
) -> Any:
  """Implements `WeightMap.from_stored`. `options` are those of `restore`."""
  if not isinstance(tensors, Mapping):
    raise _errors.CheckpointError(
      f'`tensors` is a {type(tensors).__name__}. Pass a dict from stored names '
      'to arrays first, and the state second.'
    )
  source = _source.Source(epath.Path('the tensors'))
  with _errors.translated('read', source.path):
    # As in a file, a `/` in a name nests it.
    given = _serialization.FlatTree(tensors).entries.values()
    entries = {'/'.join(map(str, entry.keys)): entry for entry in given}
    source.entries = {p: _leaves.describe(p, x) for p, x in entries.items()}
  with _errors.translated('restore into', 'this target'):
    flat = _serialization.FlatTree(state)
    target = _restore.describe(flat)
  rules = _rules.Rules(weight_map=table, **options)
  plan = _plan.Plan(source.entries, target, rules, foreign=True)
  if plan.problems:
    raise _restore.refusal(source, plan)
  for path in plan.report.kept:
    if _targets.is_abstract(flat.entries[path].value):
      raise _errors.CheckpointError(
        f'No rule fills `{path}`, which is abstract or was donated. Pass a '
        'state in which it has a value.'
      )
  likes = {path: flat.entries[path].value for path in plan.feeds}
  shardings = {path: _shardings.of(x) for path, x in likes.items()}
  results = _compute(table, plan.feeds, entries, shardings)
  values = {path: _like(results[path], x) for path, x in likes.items()}
  values |= _slot_checks.initialized_again(plan, target, flat, values)
  return flat.rebuild(values)


def _compute(
  table: _table.WeightMap,
  feeds: Mapping[str, _feeds.Feed],
  entries: Mapping[str, _serialization.Entry],
  shardings: Mapping[str, Any],
) -> dict[str, jax.Array]:
  """Computes all feeds from the given arrays in one jitted call."""
  paths = {path for feed in feeds.values() for path in feed.paths}
  arrays = {path: _data(path, entries[path].value) for path in sorted(paths)}
  results = []
  for name, feed in feeds.items():
    _check_dtype(name, feed.leaf.data_dtype)
    form = feed.leaf.data_shape, feed.leaf.data_dtype
    results.append((name, feed.paths, form, shardings.get(name)))
  key = table.rules, tuple(results)
  return _on_device.run(_on_device.Program(feeds, shardings, key), arrays)


def _data(path: str, x: Any) -> Any:
  """Returns a leaf's array, or for PRNG keys their raw integers."""
  if _targets.is_abstract(x):
    raise _errors.CheckpointError(
      f'`{path}` is abstract or was donated, and has no data. Pass real '
      'arrays, or call this under `jax.eval_shape`.'
    )
  return jax.random.key_data(x) if _trees.is_key(x) else x


def _check_dtype(name: str, dtype: Any) -> None:
  if (
    not _leaves.is_number(dtype)
    or jax.dtypes.canonicalize_dtype(dtype) != dtype
  ):
    raise _errors.CheckpointError(
      f'`{name}` would be {dtype}, which JAX cannot hold, or only with '
      '`jax_enable_x64`. Give it another type, or leave it out.'
    )


def _like(data: jax.Array, like: Any) -> jax.Array:
  """Gives a result the PRNG key type and the sharding of the target's leaf."""
  if _trees.is_key(like):
    data = _trees.wrap_key_data(data, like.dtype)
  sharding = _targets.sharding_of(like)
  return data if sharding is None else _reshard(data, sharding)


def _reshard(x: jax.Array, wanted: Any) -> jax.Array:
  """Gives an array another sharding, on the devices if the meshes allow it.

  `jax.device_put` goes through the host when it has to cut shards differently.
  So between meshes of one size, it only moves whole shards to the wanted
  devices, and a jitted function then cuts them.
  """
  own = None if isinstance(x, jax.core.Tracer) else x.sharding
  if (
    isinstance(own, jax.NamedSharding)
    and isinstance(wanted, jax.NamedSharding)
    and own.mesh.size == wanted.mesh.size
    and not own.is_equivalent_to(wanted, x.ndim)
  ):
    devices = wanted.mesh.devices.reshape(own.mesh.axis_sizes)
    mesh = jax.sharding.Mesh(devices, own.mesh.axis_names)
    with _shardings.enter(None):
      x = jax.device_put(x, jax.NamedSharding(mesh, own.spec))
      on_devices = jax.NamedSharding(wanted.mesh, wanted.spec)
      x = jax.jit(_identity, out_shardings=on_devices)(x)
  return jax.device_put(x, wanted)


def _identity(x: jax.Array) -> jax.Array:
  return x
