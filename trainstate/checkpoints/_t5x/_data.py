"""T5X's wrappers around CLU's data iterators."""

from collections.abc import Iterator, Mapping
from typing import Any

from clu import data
from etils import epath
import jax
import jax.numpy as jnp
import numpy as np

from trainstate import partitioning
from trainstate._tree import _types
from trainstate.checkpoints._t5x import _configs


class ShardedDatasetIterator(data.DatasetIterator):
  """Joins the parts of each batch that the hosts read into global arrays.

  Args:
    iterator: Gives this host's part, as `partitioner.get_data_layout` says.
    partitioner: Shards the batches.
    global_shapes: The shape of each array of a whole batch.
  """

  def __init__(
    self,
    iterator: data.DatasetIterator,
    partitioner: partitioning.BasePartitioner,
    global_shapes: _types.PyTree,
  ):
    self._iterator, self._global_shapes = iterator, global_shapes
    self._sharding = jax.sharding.NamedSharding(
      partitioner.mesh, partitioner.data_partition_spec
    )

  def __next__(self) -> _types.PyTree:
    def join(part: Any, shape: Any) -> jax.Array:
      # An element spec has `None` for a size that varies.
      sizes = [m if n is None else n for n, m in zip(shape, np.shape(part))]
      return jax.make_array_from_process_local_data(
        self._sharding, np.asarray(part), tuple(sizes)
      )

    return jax.tree.map(join, next(self._iterator), self._global_shapes)

  @property
  def iterator(self) -> Iterator[_types.PyTree]:
    """The iterator of this host's parts; for tf.data, TensorFlow's own."""
    is_tensorflow = isinstance(self._iterator, data.TfDatasetIterator)
    return self._iterator.iterator if is_tensorflow else self._iterator

  @property
  def element_spec(self) -> _types.PyTree:
    """The shapes and dtypes of this host's part of a batch."""
    return self._iterator.element_spec

  def reset(self) -> None:
    """Goes back to the first batch."""
    self._iterator.reset()

  def save(self, filename: epath.Path) -> None:
    """Saves this host's position.

    Args:
      filename: The start of the names of its files.
    """
    self._iterator.save(filename)

  def restore(self, filename: epath.Path) -> None:
    """Sets this host's position.

    Args:
      filename: As for `save`.
    """
    self._iterator.restore(filename)


def prepare_train_iter(
  train_iter: data.DatasetIterator,
  *,
  partitioner: partitioning.BasePartitioner,
  checkpoint_cfg: _configs.CheckpointConfig | None,
  data_layout: partitioning.DataLayout,
) -> data.PeekableDatasetIterator:
  """Wraps this host's data in the iterator that T5X's trainer expects.

  Args:
    train_iter: A CLU `DatasetIterator`, or a `tf.data.Dataset`.
    partitioner: Shards the batches.
    checkpoint_cfg: Not used, since the position can always be saved.
    data_layout: Gives the size of a whole batch.

  Returns:
    An iterator of global arrays, which also has `peek`.

  Raises:
    ValueError: `train_iter` is of another type.
  """
  if hasattr(train_iter, 'as_numpy_iterator'):
    train_iter = data.TfDatasetIterator(train_iter, checkpoint=True)
  if not isinstance(train_iter, data.DatasetIterator):
    raise ValueError(
      f'`train_iter` is a {type(train_iter).__name__}. Give a '
      '`clu.data.DatasetIterator` or a `tf.data.Dataset`.'
    )
  shapes = jax.tree.map(
    lambda spec: (data_layout.batch_size, *spec.shape[1:]),
    train_iter.element_spec,
  )
  sharded = ShardedDatasetIterator(train_iter, partitioner, shapes)
  return data.PeekableDatasetIterator(sharded)


def get_zeros_batch_like_spec(
  batch_spec: Mapping[str, Any],
) -> dict[str, jax.Array]:
  """Makes a batch of zeros, with which a step can be compiled.

  Args:
    batch_spec: For each feature, anything with a `shape` and a `dtype`.

  Returns:
    An array for each feature.
  """
  return {name: jnp.zeros(x.shape, x.dtype) for name, x in batch_spec.items()}
