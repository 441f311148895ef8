"""Writes a model's weights as safetensors, in Hugging Face's layout."""

from collections.abc import Mapping
import contextlib
import json
import os
import re

from etils import epath
import jax
import numpy as np

from trainstate._tree import _types
from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats import safetensors
from trainstate.checkpoints._mapping import _evaluation
from trainstate.checkpoints._mapping import _table
from trainstate.checkpoints._mapping import _weight_map
from trainstate.checkpoints._restore import _read
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._storage import _hosts
from trainstate.checkpoints._tools import _gather
from trainstate.checkpoints._tools import _progress

_SUFFIX = '.safetensors'


def export(
  state: _types.PyTree | epath.PathLike,
  folder: epath.PathLike,
  *,
  weight_map: _table.WeightMap | None = None,
  dtype: jax.typing.DTypeLike | None = None,
  max_shard_bytes: int | None = 5 << 30,
  allow_unused: _patterns.Patterns = (),
  config: Mapping[str, object] | None = None,
  step: int | None = None,
  overwrite: bool = False,
  progress: _progress.Progress | None = None,
  filename: str = 'model.safetensors',
  config_filename: str = 'config.json',
) -> None:
  """Writes a model's weights as `model.safetensors`, or as indexed shards.

  It holds one tensor at a time. On several hosts all call it, and the first
  writes. With a schedule-free optimizer, the weights are those that
  `for_inference()` gives.

  Args:
    state: A state or another tree, or the path of a checkpoint.
    folder: Where to write. Other files in it are left as they are.
    weight_map: Is read from right to left. Without one, the parameters and the
      mutable collections are written under their own paths.
    dtype: The type for all floats; by default each keeps its own.
    max_shard_bytes: The most bytes of tensors in a file, unless it has only
      one. `None` always gives one file.
    allow_unused: Regexes for parameters and mutables that need no rule.
    config: JSON to write beside the weights.
    step: The step, if `state` is the path of a run; by default the latest.
    overwrite: Replace the model that the folder holds.
    progress: Is called with the bytes done and the bytes in all.
    filename: The name of the file of weights, after which shards and their
      index are named too. PEFT wants `adapter_model.safetensors`.
    config_filename: The name of the file for `config`. PEFT wants
      `adapter_config.json`.

  Raises:
    CheckpointError: A parameter has no rule, a rule does not fit or has `load`
      without `save`, a value overflows `dtype`, or the folder holds a model.

  Examples:
    >>> import jax.numpy as jnp
    >>> from trainstate import TrainState, checkpoints
    >>> state = TrainState.create(None, {'params': {'w': jnp.ones((2, 3, 4))}})
    >>> table = checkpoints.WeightMap([('h.{l}.w', 'target/w', 'o i -> l i o')])
    >>> checkpoints.export(state, 'out', weight_map=table, dtype='bfloat16')
    >>> {k: x.shape for k, x in checkpoints.inspect('out').leaves.items()}
    {'h.0.w': (4, 3), 'h.1.w': (4, 3)}
  """
  with _hosts.Group('an export') as group:
    names = _Names(filename, config_filename)
    writer = _Writer(
      folder, names, max_shard_bytes, config, overwrite, progress
    )
    floats = _leaves.float_type(dtype)

    def write(source: _source.Source) -> None:
      feeds = _weight_map.exported(source, weight_map, allow_unused, floats)
      with _errors.translated('export to', writer.folder):
        writer.write(source, feeds)

    if isinstance(state, str | os.PathLike):
      group.lead(
        lambda: _read.with_checkpoint(
          state, step, lambda source: write(_evaluation.of_source(source))
        )
      )
    elif step is not None:
      raise _errors.CheckpointError(
        '`step` picks a checkpoint of a run. Leave it out, or pass the path.'
      )
    else:
      with _errors.translated('read', 'the state'):
        state = _evaluation.of_tree(state)
      _gather.on_first_host(state, write, group)


class _Shard(_weight_map.View):
  """The tensors of one exported file, which reports its reads as progress."""

  def __init__(
    self,
    source: _source.Source,
    feeds: _weight_map.Feeds,
    meter: _progress.Meter,
  ):
    super().__init__(source, feeds)
    self._meter = meter
    self.metadata = {'format': 'pt'}  # transformers 4 insists on this.

  def _read(self, path: str, region: _regions.Region) -> np.ndarray:
    data = super()._read(path, region)
    self._meter.advance(data.nbytes)
    return data


class _Names:
  """The names of a model's files, after Hugging Face's conventions."""

  def __init__(self, single: str, config: str):
    for argument, name, suffix in (
      ('filename', single, _SUFFIX),
      ('config_filename', config, '.json'),
    ):
      pattern = rf'[^./\\\0][^/\\\0]*(?<!\.index){re.escape(suffix)}'
      if not (isinstance(name, str) and re.fullmatch(pattern, name)):
        raise _errors.CheckpointError(
          f'`{argument}` is {name!r:.200}. Give a plain name that ends in '
          f'{suffix}, without a folder.'
        )
    self.single, self.config = single, config
    self._stem = single.removesuffix(_SUFFIX)
    self.index = self._stem + safetensors.INDEX_SUFFIX

  def shard(self, number: int, count: int) -> str:
    numbered = f'{self._stem}-{number:05}-of-{count:05}{_SUFFIX}'
    return numbered if count > 1 else self.single

  def holds_weights(self, name: str) -> bool:
    """Returns whether a file name is this model's weights, shard or index."""
    unnumbered = re.sub(r'-\d+-of-\d+(?=\.safetensors$)', '', name)
    return name in (self.single, self.index) or unnumbered == self.single


class _Writer:
  """Puts the files of one model into a folder."""

  def __init__(
    self,
    folder: epath.PathLike,
    names: _Names,
    max_shard_bytes: int | None,
    config: Mapping[str, object] | None,
    overwrite: bool,
    progress: _progress.Progress | None,
  ):
    self.folder, self._names = _files.absolute(folder), names
    self._storage = _storage.of(self.folder)
    self._limit = float('inf') if max_shard_bytes is None else max_shard_bytes
    if not isinstance(self._limit, int | float | np.number) or self._limit <= 0:
      raise _errors.CheckpointError(
        f'`max_shard_bytes` is {max_shard_bytes!r}. Give a positive number, '
        'such as 5 << 30.'
      )
    with _errors.translated('write', '`config` as JSON'):
      self._config = None if config is None else _json(dict(config))
    self._overwrite, self._meter = overwrite, _progress.Meter(progress)

  def write(self, source: _source.Source, feeds: _weight_map.Feeds) -> None:
    """Writes the weight files, index and config, and deletes stale files."""
    old, index = self._old_files(source), self._names.index
    shards = self._shards(source, feeds)
    checks_first = len(shards) > 1 and not old.isdisjoint(shards)
    passes = 2 if checks_first else 1
    self._meter.expect(passes * sum(x.nbytes for x in shards.values()))
    if checks_first:
      # Several files cannot be replaced atomically. So read all data once while
      # the old model is intact, to find any error, and then delete the old
      # index, so that it never lists a mix of old and new files.
      for shard in shards.values():
        for name in shard.entries:
          shard.check(name)
      self._storage.delete(self.folder / index)
    written = []
    try:
      for name, shard in shards.items():
        safetensors.write(shard, self.folder / name)
        written.append(name)
    except BaseException:
      for name in written:
        with contextlib.suppress(OSError):
          self._storage.delete(self.folder / name)
      raise
    if len(shards) > 1:
      self._storage.write(self.folder / index, [_index(shards)])
      written.append(index)
    if self._config is not None:
      self._storage.write(self.folder / self._names.config, [self._config])
    for name in sorted(old - set(written), key=lambda name: name != index):
      self._storage.delete(self.folder / name)
    # If the source turns out to have changed, it is exported again.
    self._overwrite = True

  def _old_files(self, source: _source.Source) -> set[str]:
    """Returns the folder's weight files, or raises if they have to be kept."""
    entry = _files.stat(self.folder)
    if (entry and not entry.is_folder) or self.folder.suffix == _SUFFIX:
      raise _errors.CheckpointError(
        f'{self.folder} names a file. Give a folder, and the name of the file '
        'in it as `filename`.'
      )
    names = _files.children(self.folder)
    old = set(filter(self._names.holds_weights, names))
    if source.path.name in old and (
      _storage.of(source.path).resolve(source.path.parent)
      == self._storage.resolve(self.folder)
    ):
      raise _errors.CheckpointError(
        f'{self.folder} holds the source of the export. Write elsewhere.'
      )
    taken = old or (self._config is not None and self._names.config in names)
    if taken and not self._overwrite:
      raise _errors.CheckpointError(
        f'{self.folder} holds a model. Choose another folder, or pass '
        'overwrite=True (on the command line, --overwrite).'
      )
    return old

  def _shards(
    self, source: _source.Source, feeds: _weight_map.Feeds
  ) -> dict[str, _source.Source]:
    """Groups the tensors into files of at most `max_shard_bytes`, by name."""
    groups: list[_weight_map.Feeds] = [{}]
    size = 0
    for name, feed in feeds.items():
      if groups[-1] and size + feed.leaf.nbytes > self._limit:
        groups.append({})
        size = 0
      groups[-1][name] = feed
      size += feed.leaf.nbytes
    shards: dict[str, _source.Source] = {}
    for number, group in enumerate(groups, 1):
      name = self._names.shard(number, len(groups))
      shards[name] = _Shard(source, group, self._meter)
    return shards


def _index(shards: Mapping[str, _source.Source]) -> bytes:
  """Returns the JSON index that says which file holds each tensor."""
  files = {name: file for file, x in shards.items() for name in x.entries}
  total = sum(shard.nbytes for shard in shards.values())
  return _json({'metadata': {'total_size': total}, 'weight_map': files})


def _json(value: object) -> bytes:
  return json.dumps(value, indent=2).encode() + b'\n'
