"""Restores what a checkpoint has, and initialises only the rest."""

from collections.abc import Callable
import functools
from typing import Any, TypeVar, Unpack
import warnings

from etils import epath
import jax

from trainstate import partitioning
from trainstate._tree import _shardings
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._formats import _steps
from trainstate.checkpoints._formats.native import iterators
from trainstate.checkpoints._mapping import _report
from trainstate.checkpoints._mapping import _rules
from trainstate.checkpoints._restore import _initializer
from trainstate.checkpoints._restore import _read
from trainstate.checkpoints._restore import _restore
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._storage import _hosts

T = TypeVar('T')


def restore_or_init(
  path: epath.PathLike,
  make_state: Callable[..., T],
  *args: Any,
  partitioner: partitioning.BasePartitioner | None = None,
  required: bool = False,
  step: int | None = None,
  iterator: iterators.Iterators | None = None,
  **options: Unpack[_rules.Options],
) -> _restore.Restored[T]:
  """Restores the latest step, or runs `make_state(*args)` if there is none.

  The result's `restored` says which. Either way each array is placed where
  `make_state`, or the partitioner, would put it. A run whose steps are all
  damaged raises.

  On a restore `make_state` is traced, and only the leaves that keep their own
  values are initialised. With no partitioner, a trace does not show shardings
  along Auto axes, nor those on another mesh than the current one. Then
  `make_state` runs, and its arrays are freed before the stored ones are read.
  It also runs for a step that was saved without some of its parameters.

  Args:
    path: A run folder, a step folder or a file. It need not exist.
    make_state: Builds the state, or any other tree.
    *args: Its arguments. A partitioner traces the arrays among them, and all
      others, such as widths and names, are passed as they are.
    partitioner: Shards the state, whether it is read or initialised.
    required: Raise if there is no checkpoint, as a warm start should.
    step: As for `restore`. Naming a step makes it required.
    iterator: As for `restore`.
    **options: The other arguments of `restore`.

  Returns:
    The state, with its step, its metadata and a report.

  Raises:
    CheckpointError: If what is at `path` is damaged or does not fit the state,
      or if a checkpoint is required and there is none.

  Examples:
    >>> import jax.numpy as jnp
    >>> from trainstate import TrainState, checkpoints, optimizers
    >>> def make_state():
    ...   return TrainState.create(optimizers.sgd(0.1), {'params': jnp.ones(2)})
    >>> first = checkpoints.restore_or_init('run', make_state)
    >>> with checkpoints.CheckpointManager('run') as manager:
    ...   _ = manager.save(7, first.state.replace_step(first.state.step + 7))
    >>> first.restored, checkpoints.restore_or_init('run', make_state).step
    (False, 7)
  """
  initializer = _initializer.Initializer(make_state, args, partitioner)
  mesh = _shardings.current_mesh() if partitioner is None else partitioner.mesh
  try:
    rules = _rules.Rules(**options)
    iterators.named(iterator)
    # Only the state's shardings tell whether the hosts restore it together.
    joint = jax.process_count() > 1 and _restore.spans_hosts(initializer.target)
  except BaseException as error:
    if isinstance(mesh, jax.sharding.Mesh) and mesh.is_multi_process:
      _hosts.Group('a restore').abandon(error)  # The others wait for us.
    raise
  group = _hosts.Group('a restore', joint=joint)

  @functools.cache  # Nothing is traced until a checkpoint has been found.
  def restorer(is_partial: bool) -> _restore.Restorer:
    try:
      # The parameters that a save left out must match those of the first run
      # bit for bit, and a compiled trace may round differently.
      target = initializer.make_now() if is_partial else initializer.target
    except _errors.CheckpointError as error:
      # `make_state` read another checkpoint, whose damage or absence must not
      # be taken for that of this one.
      raise _errors.CheckpointError(str(error)) from error
    try:
      return _restore.Restorer(
        target, rules, iterator, initializer.all_but, group
      )
    except _errors.CheckpointError:  # A serialization handler may need values.
      target = initializer.everything()
      return _restore.Restorer(target, rules, iterator, group=group)

  try:
    return _read.with_checkpoint(
      path, step, lambda x: restorer(bool(x.left_out)).from_source(x), group
    )
  except _errors.NothingThereError as error:
    if required or step is not None:
      raise
    if _steps.find(_files.absolute(path)).numbered:
      warnings.warn(f'Starting from scratch: {error}', stacklevel=2)
  state = initializer.everything()
  # This also refuses a state that no checkpoint could hold, before it trains.
  entries = _restore.Restorer(state, rules, group=group).flat.entries
  values = [path for path, x in entries.items() if hasattr(x.value, 'shape')]
  return _restore.Restored(state, {}, None, _report.Report(kept=values), None)
