"""T5X's helpers for programs that call TensorStore or Orbax themselves."""

from typing import Any

from etils import epath
from flax import serialization
import jax
import tensorstore as ts

from trainstate import partitioning
from trainstate._tree import _trees
from trainstate._tree import _types
from trainstate.checkpoints._t5x import _transformations


def register_ts_spec_for_serialization() -> None:
  """Lets `flax.serialization` store a `tensorstore.Spec`, as its JSON."""
  serialization.register_serialization_state(
    ts.Spec, ts.Spec.to_json, lambda _, state: ts.Spec(state), override=True
  )


def fake_param_info(
  maybe_tspec: object,
) -> _transformations.ParameterInfo | None:
  """Describes a read of the whole of one leaf of a T5X index.

  Args:
    maybe_tspec: A `tensorstore.Spec`, an inline value or `None`.

  Returns:
    `None` for `None`. Otherwise a record whose `shape`, `ts_spec` and
    `local_chunk_info` are filled in for a spec.
  """
  if maybe_tspec is None:
    return None
  if not isinstance(maybe_tspec, ts.Spec):
    return _transformations.ParameterInfo('', ())
  whole = partitioning.LocalChunkInfo((slice(None),), 0)
  shape = tuple(maybe_tspec.to_json()['metadata']['shape'])
  return _transformations.ParameterInfo('', shape, maybe_tspec, whole)


def get_restore_parameters(
  directory: epath.PathLike, structure: _types.PyTree
) -> tuple[_types.PyTree, _types.PyTree]:
  """Makes the arguments with which Orbax's type handlers read each leaf.

  It needs `orbax-checkpoint`. `checkpoints.load` reads the leaves without it.

  Args:
    directory: The folder of a tree that Orbax saved.
    structure: A tree with the same keys.

  Returns:
    Two such trees, of Orbax's `ParamInfo` and of its `RestoreArgs`.
  """
  from orbax.checkpoint import type_handlers

  folder = epath.Path(directory)
  shared = dict(
    parent_dir=folder,
    is_ocdbt_checkpoint=type_handlers.is_ocdbt_checkpoint(folder),
    ts_context=type_handlers.get_ts_context(),
  )

  def info(names: _trees.Names, _: Any) -> Any:
    name = '.'.join(names)
    return type_handlers.ParamInfo(name=name, path=folder / name, **shared)

  arguments = jax.tree.map(lambda _: type_handlers.RestoreArgs(), structure)
  return _trees.map_with_names(info, structure), arguments
