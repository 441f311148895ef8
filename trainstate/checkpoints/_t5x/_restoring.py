"""Finds and restores the checkpoints that a restore config selects."""

from collections.abc import Callable, Iterator, Mapping
import functools
import inspect
import os
from typing import Any, TypeVar
import warnings

from etils import epath
import jax

from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats import _steps
from trainstate.checkpoints._restore import _read
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._storage import _hosts
from trainstate.checkpoints._t5x import _advice
from trainstate.checkpoints._t5x import _configs
from trainstate.checkpoints._t5x import _transformations

T = TypeVar('T')


def visit(
  path: epath.PathLike, mode: str, use: Callable[[str], T], *, joint: bool
) -> Iterator[T]:
  """Calls `use` on the checkpoints that `mode` selects under `path`.

  Args:
    path: One of the config's paths.
    mode: `latest`, `all` or `specific`. For `latest`, if `use` finds the step
      damaged, it is called again with an earlier one.
    use: Is called with the path of a checkpoint. Its results are yielded.
    joint: Whether all processes call this, and should get the same steps.
  """
  root = _files.absolute(path)
  if mode == 'specific':
    yield use(os.fspath(path))
  elif mode == 'all' and (steps := _step_folders(root, joint)):
    yield from map(use, steps)
  else:
    yield from _latest(root, use, joint)


def _step_folders(root: epath.Path, joint: bool) -> list[str]:
  """Returns the folders of a run's finished steps, as one host lists them."""

  def names() -> list[str]:
    folders = _steps.finished(root).values()
    return [os.fspath(folder.relative_to(root)) for folder in folders]

  with _hosts.Group('listing the steps to restore', joint=joint) as group:
    return [os.fspath(root / name) for name in group.lead(names)]


def _latest(root: epath.Path, use: Callable[[str], T], joint: bool) -> list[T]:
  """Returns `use`'s result for the latest step in a list, or an empty list."""
  opened = []

  def use_source(source: _source.Source) -> T:
    opened.append(source.path)
    return use(os.fspath(source.path))

  try:
    group = _hosts.Group('a restore', joint=joint)
    return [_read.with_checkpoint(root, None, use_source, group)]
  except _errors.NothingThereError as error:
    if opened:  # The run has a step, so `use` has missed some other path.
      raise
    reason = str(error)

  # An empty folder is a new run. A missing one, or one that has only unfinished
  # steps, may be a mistake.
  def needs_warning() -> bool:
    with _errors.translated('list', root):
      return _files.stat(root) is None or bool(_steps.find(root).numbered)

  with _hosts.Group('finding nothing to restore', joint=joint) as group:
    if group.lead(needs_warning):
      warnings.warn(f'Found nothing to restore: {reason}', stacklevel=4)
  return []


def _functions(config: _configs.RestoreCheckpointConfig) -> list[Any]:
  """Returns a config's functions, starting with its `assignment_map`.

  A config from an older pickle does not have the map among its functions.
  """
  functions = list(config.state_transformation_fns or ())
  if (pairs := config.assignment_map) is not None:
    functions.insert(0, _transformations.ApplyAssignmentMap(pairs))
  return _transformations.without_redundant_maps(functions)


def get_fallback_state(
  restore_cfg: _configs.RestoreCheckpointConfig | None,
  init_fn: Callable[[jax.Array], T],
  init_rng: jax.Array | None,
) -> T | None:
  """Initialises the state dict that fills a checkpoint's gaps, if needed.

  Args:
    restore_cfg: The config, if any.
    init_fn: Makes a state dict from a key.
    init_rng: The key.

  Returns:
    `init_fn(init_rng)` if the config has `fallback_to_scratch`, else `None`.

  Raises:
    CheckpointError: The config has `fallback_to_scratch`, but there is no key,
      or neither an `assignment_map` nor `state_transformation_fns`.
  """
  if restore_cfg is None or not restore_cfg.fallback_to_scratch:
    return None
  no_map = restore_cfg.assignment_map is None
  if no_map and not restore_cfg.state_transformation_fns:
    raise _errors.CheckpointError(
      '`fallback_to_scratch` needs an `init_rng`, and an `assignment_map` or '
      '`state_transformation_fns`. To load what matches and initialise the '
      'rest, set assignment_map=().'
    )
  if init_rng is None:
    raise _errors.CheckpointError(
      '`fallback_to_scratch` needs an `init_rng`, and that is None. Pass the '
      'key with which to initialise what the checkpoint lacks.'
    )
  return init_fn(init_rng)


def restore(
  reader: Any,
  config: _configs.RestoreCheckpointConfig,
  fallback_state: Mapping[str, Any] | None,
  path: epath.PathLike,
) -> Any:
  """Restores one path with a checkpointer or a manager, as a config says."""
  functions = _functions(config)
  if not config.strict:
    functions.append(_transformations.drop_unused)
  if 'options' not in inspect.signature(reader.restore).parameters:
    # A subclass that was written for T5X expects the map to rename only the
    # paths that it matches. Wrapping it keeps `as_rules` from moving slots too.
    functions = [
      functools.partial(fn.__call__)
      if isinstance(fn, _transformations.ApplyAssignmentMap) and fn.pairs
      else fn
      for fn in functions
    ]
  options = {} if fallback_state is None else {'fallback_state': fallback_state}
  with _advice.for_config():
    return reader.restore(
      path=os.fspath(path), state_transformation_fns=functions, **options
    )
