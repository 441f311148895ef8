"""Decides whether a step that is already in a run holds a given tree.

It does if a plain restore of the step would give that tree, bit for bit. The
stored values are read and compared, each host taking the share that it would
have written. So the answer does not depend on the format of the step, or on the
mesh that saved it, and a step that passes is also known to be intact.
"""

from collections.abc import Mapping
import contextlib
import functools
import json
import re
from typing import Any
import warnings

from etils import epath
import numpy as np

from trainstate._tree import _serialization
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._core import _threads
from trainstate.checkpoints._formats import _detect
from trainstate.checkpoints._formats.native import iterator_files
from trainstate.checkpoints._formats.native import manifest
from trainstate.checkpoints._mapping import _plan
from trainstate.checkpoints._mapping import _rules
from trainstate.checkpoints._save import _snapshot
from trainstate.checkpoints._save import _write
from trainstate.checkpoints._storage import _hosts


def difference(
  path: epath.Path, tree: Any, options: Mapping[str, Any], group: _hosts.Group
) -> str | None:
  """Compares a step with a tree, and gives all hosts the same answer.

  The tree alone decides. If it is the same, a warning names any metadata,
  metric or data position in `options` that the step does not have. These often
  hold the time, and so are no sign of another run.

  Args:
    path: The step.
    tree: The tree that would be saved there.
    options: The arguments with which its `LiveSnapshot` would be made.
    group: The hosts.

  Returns:
    A sentence on the first difference or damage, or `None` if there is none.
  """
  try:
    source = group.each(lambda: _detect.open_one(path))
    if any(iterator_files.listed(source.iterators)):
      group.lead(lambda: iterator_files.check(source))
    select = _with_stored(options.get('select'), tree, source)
    snapshot = _snapshot.LiveSnapshot(
      tree, group, **{**options, 'select': select}
    )
    with contextlib.closing(snapshot):
      _write.check_same(snapshot, group)
      for name, value in snapshot.left_out().items():
        if source.left_out.get(name, value) != value:
          return f'It was saved beside other values of `{name}`.'
      found, unstored = group.run(
        lambda: (
          _value_difference(source, snapshot),
          _unstored(source, snapshot),
        ),
        lambda reports: (
          next((text for text, _ in reports if text), None),
          sorted({name for _, names in reports for name in names}),
        ),
      )
  except _errors.DamagedError as error:
    return str(error)
  if found is None and unstored:
    warnings.warn(
      f'{path} already holds this state, and a saved step is never changed. So '
      f'this is not stored: {", ".join(unstored)}. To store it, pass it to the '
      'call that first saves the step.',
      stacklevel=4,
    )
  return found


def _with_stored(
  select: _patterns.Patterns | None, tree: Any, source: _source.Source
) -> _patterns.Patterns | None:
  """Extends `select` to the leaves that the step has, which must match too."""
  if select is None:
    return None
  entries = _serialization.FlatTree(tree).entries
  selected = set(_patterns.select(entries, select))
  stored = entries.keys() & source.entries.keys()
  if stored <= selected:
    return select
  return '|'.join(map(re.escape, sorted(selected | stored)))


def _value_difference(
  source: _source.Source, snapshot: _snapshot.Snapshot
) -> str:
  """Describes the first way in which a stored step differs from a snapshot.

  It compares only this host's share, and returns '' if that is equal.
  """
  plan = _plan.Plan(
    source.entries,
    _plan.Target(snapshot.leaves, (), (), {}),
    _rules.Rules(),
    foreign=source.format != 'trainstate',
  )
  if plan.problems:
    return plan.problems[0].removesuffix('.') + '.'
  if one_sided := [*plan.report.kept, *plan.report.dropped, *plan.adopted]:
    return f'Only one of the two has a value at `{one_sided[0]}`.'

  def read(path: str, region: _regions.Region) -> np.ndarray:
    no_initial: Any = None  # Only a resized leaf needs the target's own value.
    return plan.feeds[path].read(source, region, no_initial)

  for path, leaf in snapshot.leaves.items():
    if leaf.kind == 'python':
      stored = plan.feeds[path].leaf
      value = stored.value if stored.kind == 'python' else read(path, ()).item()
      if repr(value) != repr(leaf.value):  # A NaN is not equal to itself.
        return f'`{path}` is {value!r:.80} there, and {leaf.value!r:.80} here.'

  def compare_file(name: str, arrays: list[np.ndarray]) -> str:
    pieces = snapshot.layout.files[name].pieces
    for (path, _, region), array in zip(pieces, arrays):
      stored = _leaves.as_bytes(read(path, region))
      if not np.array_equal(stored, _leaves.as_bytes(array)):
        return f'`{path}` has other values there.'
    return ''

  tasks = (
    (
      2 * file.nbytes,
      functools.partial(compare_file, name, snapshot.fetch(name)),
    )
    for name, file in snapshot.layout.files.items()
  )
  results = _threads.ahead(
    tasks,
    workers=max(4, source.concurrency),
    max_bytes=snapshot.max_pending_bytes,
  )
  with contextlib.closing(results):
    return next(filter(None, results), '')


def _unstored(
  source: _source.Source, snapshot: _snapshot.Snapshot
) -> list[str]:
  """Lists the metadata, metrics and data positions that the step lacks.

  Those are the ones that the snapshot has, and that are missing or different in
  the stored step.
  """
  host, header, names = snapshot.layout.host, snapshot.header, []
  if host == 0:  # Only the first host's metadata and metrics are ever stored.
    metrics = {name: float(x) for name, x in header['metrics'].items()}
    for key in _changed_keys(header['metadata'], source.metadata):
      names.append(f'`metadata[{key!r}]`')
    for key in _changed_keys(metrics, source.metrics):
      names.append(f'`metrics[{key!r}]`')
  if snapshot.iterator is not None:
    stored = source.iterators or [{}]
    if _changed_keys(
      manifest.positions_by_name(snapshot.iterator),
      manifest.positions_by_name(stored[host % len(stored)]),
    ):
      names.append('the position of `iterator`')
  return names


def _changed_keys(
  given: Mapping[Any, Any], stored: Mapping[Any, Any]
) -> list[Any]:
  """Returns the keys of `given` that `stored` lacks or has other values for."""
  # As JSON, a NaN equals a NaN, and True differs from 1.
  text = functools.partial(json.dumps, sort_keys=True)
  return [
    key
    for key, value in given.items()
    if key not in stored or text(value) != text(stored[key])
  ]
