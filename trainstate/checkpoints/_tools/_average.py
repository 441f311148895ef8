"""Averages the parameters of several checkpoints."""

from collections.abc import Container, Iterable, Sequence
import dataclasses
import os
from typing import Any, TypeVar, Unpack
import warnings

from etils import epath
import jax.numpy as jnp
import numpy as np

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats import _versions
from trainstate.checkpoints._mapping import _evaluation
from trainstate.checkpoints._mapping import _roles
from trainstate.checkpoints._mapping import _rules
from trainstate.checkpoints._restore import _read
from trainstate.checkpoints._restore import _restore
from trainstate.checkpoints._storage import _hosts

T = TypeVar('T')


def average(
  paths: Iterable[epath.PathLike],
  target: T,
  **options: Unpack[_restore.StepOptions],
) -> _restore.Restored[T]:
  """Restores the mean of the parameters of several checkpoints into `target`.

  The floats among the parameters and the mutable collections are averaged, and
  all floats of a tree that is no state. They are summed in float32, or in their
  own type if that is wider, and rounded once. All else comes from the last
  checkpoint: integers, keys, slots, extras, the step and the metadata.

  A schedule-free optimizer's `z` is averaged too, so that `for_inference()`
  gives the mean of the evaluation weights. An `InferenceState`, or with
  `params_only` any target without an optimizer, gets that mean directly.

  Each host reads only its own regions, a few leaves at a time. With a target
  that spans several hosts, all of them call this.

  Args:
    paths: Step folders or files, in any formats that we read. Of a run, the
      latest step is taken.
    target: As for `restore`.
    **options: The options of `restore`, other than `step`. With `cast=True`, a
      float32 target gets the unrounded mean of bfloat16 checkpoints.

  Returns:
    As `restore` does. Its `path` is that of the last checkpoint.

  Raises:
    CheckpointError: A checkpoint cannot be read or was replaced meanwhile,
      their parameters differ in paths or shapes, or they do not fit the target.

  Examples:
    >>> import numpy as np
    >>> from trainstate import checkpoints
    >>> for n in (1, 2):
    ...   checkpoints.save(f'step_{n}', {'w': np.full(2, float(n))})
    >>> checkpoints.average(['step_1', 'step_2'], {'w': np.zeros(2)}).state
    {'w': array([1.5, 1.5])}
  """
  with _hosts.Group('an average', joint=_restore.spans_hosts(target)) as group:
    given: dict[str, Any] = dict(options)
    iterator = given.pop('iterator', None)
    rules = _rules.Rules(**given)
    restorer = _restore.Restorer(target, rules, iterator, group=group)
    sources = open_all(paths, group)
    if restorer.is_for_inference:
      sources = [_evaluation.of_source(source) for source in sources]
    mean = Mean(sources, unrounded=_roles.MODEL if rules.cast else ())
    try:
      restored = restorer.from_source(mean)
    except _errors.DamagedError:
      group.each(lambda: _versions.confirm(mean))
      raise
    group.each(lambda: _versions.confirm_reads(mean))
    return restored


def open_all(
  paths: Iterable[epath.PathLike], group: _hosts.Group | None = None
) -> list[_source.Source]:
  """Opens the checkpoints to average."""
  listed = [] if isinstance(paths, str | os.PathLike) else list(paths)
  if not listed:
    raise _errors.CheckpointError(
      f'Expected a list of the checkpoints to average, got {paths!r:.200}. For '
      'steps of a run, list their folders.'
    )
  return [_read.with_checkpoint(x, None, lambda s: s, group) for x in listed]


class Mean(_source.Source):
  """A virtual checkpoint that averages the model's floats over several others.

  All other leaves, the step and the metadata come from the last checkpoint.
  """

  def __init__(
    self, sources: Sequence[_source.Source], *, unrounded: Container[str]
  ):
    """Leaves with a role in `unrounded` keep the dtype they are summed in."""
    *others, last = self._sources = sources
    super().__init__(last.path)
    self.format, self.step, self.metadata = (
      last.format,
      last.step,
      last.metadata,
    )
    self.optimizer, self.iterators = last.optimizer, last.iterators
    self.iterator_folder = last.iterator_folder
    self.concurrency = max(source.concurrency for source in sources)
    self.watched = {k: v for x in sources for k, v in x.watched.items()}
    if all(source.identity for source in sources):
      self.identity = ' '.join(str(source.identity) for source in sources)
    self.entries, self.is_evaluated = dict(last.entries), last.is_evaluated
    # No value is right for a parameter on which the sources disagree.
    for source in sources:
      for path, value in source.left_out.items():
        if self.left_out.setdefault(path, value) != value:
          self.left_out[path] = 'several'
    self._averaged = _model_floats(last)
    if not self._averaged:
      raise _errors.CheckpointError(
        f'{last.path} holds no parameters of a float type to average.'
      )
    for other in others:
      self._check_alike(other, last)
    # The evaluation weights are a linear mix of the parameters and `z`.
    for z, _ in _evaluation.stored_slots(last).values():
      if len({_describe(source.entries.get(z)) for source in sources}) == 1:
        self._averaged.add(z)
    roles = _roles.Roles(last.entries)
    for path in self._averaged:
      dtypes = {source.entries[path].dtype for source in sources}
      if roles.role(path) in unrounded or len(dtypes) > 1:
        self.entries[path] = dataclasses.replace(
          last.entries[path], dtype=self._sum_type(path)
        )
    self._integers = {
      path
      for path, leaf in last.entries.items()
      if leaf.shape
      and roles.role(path) == _roles.PARAM
      and path not in self._averaged
    }

  def _check_alike(self, other: _source.Source, last: _source.Source) -> None:
    """Raises unless two checkpoints have float leaves of the same shapes."""
    for path in sorted(self._averaged | _model_floats(other)):
      theirs, ours = (_describe(x.entries.get(path)) for x in (other, last))
      if theirs != ours:
        raise _errors.CheckpointError(
          f'Cannot average `{path}`: it is {theirs} in {other.path}, and '
          f'{ours} in {last.path}. All have to hold the same model under the '
          'same paths.'
        )

  def _sum_type(self, path: str) -> np.dtype:
    dtypes = [source.entries[path].dtype for source in self._sources]
    return np.result_type(np.float32, *[x for x in dtypes if x.itemsize > 2])

  def cost(self, path: str, region: _regions.Region) -> int:
    sources = self._sources if path in self._averaged else self._sources[-1:]
    return sum(source.cost(path, region) for source in sources)

  def _read(self, path: str, region: _regions.Region) -> np.ndarray:
    if path not in self._averaged:
      data = self._sources[-1].read(path, region)
      if path in self._integers:
        self._warn_if_changed(path, region, data)
      return data
    total = np.zeros(_regions.extent(region), self._sum_type(path))
    with np.errstate(invalid='ignore'):
      for source in self._sources:
        np.add(total, source.read(path, region), out=total, dtype=total.dtype)
      total /= len(self._sources)
    return total.astype(self.entries[path].dtype, copy=False)

  def _warn_if_changed(
    self, path: str, region: _regions.Region, data: np.ndarray
  ) -> None:
    """Warns if an integer parameter differs between the checkpoints."""
    for other in self._sources[:-1]:
      leaf = other.entries.get(path)
      alike = leaf and leaf.data_shape == self.entries[path].data_shape
      if not (alike and np.array_equal(other.read(path, region), data)):
        warnings.warn(
          f'The parameter `{path}` differs between the checkpoints, but holds '
          f'integers, so it is taken from {self.path} and not averaged. '
          'Quantised weights have to be averaged before they are quantised.',
          stacklevel=2,
        )
        return


def _is_inexact(leaf: _leaves.Leaf) -> bool:
  return leaf.is_array and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _model_floats(source: _source.Source) -> set[str]:
  roles = _roles.Roles(source.entries)
  return {
    path
    for path, leaf in source.entries.items()
    if _is_inexact(leaf) and roles.role(path) in _roles.MODEL
  }


def _describe(leaf: _leaves.Leaf | None) -> str:
  if leaf is None or not leaf.is_value:
    return 'missing'
  return f'{"float" if _is_inexact(leaf) else leaf.type_name} {leaf.shape}'
