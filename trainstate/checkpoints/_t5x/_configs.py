"""T5X's checkpoint configs."""

from collections.abc import Callable, Sequence
import dataclasses
import os
from typing import Any

from etils import epath

from trainstate.checkpoints._t5x import _checkpointers
from trainstate.checkpoints._t5x import _interface
from trainstate.checkpoints._t5x import _transformations

CheckpointerFactory = Callable[..., _checkpointers.Checkpointer]
ManagerFactory = Callable[..., _interface.OrbaxCheckpointManagerInterface]


def _check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
  if value not in choices:
    raise ValueError(f'`{name}` must be one of {choices}. Got {value!r}.')


@dataclasses.dataclass
class SaveCheckpointConfig:
  """A trainer's settings for saving.

  Attributes:
    dtype: The float type to save parameters in, `float32` or `bfloat16`; by
      default their own.
    period: A save is due on the multiples of this.
    checkpoint_steps: A save is due on these steps too.
    keep: How many steps to keep; by default all.
    keep_dataset_checkpoints: Only warns: a data position is part of its step.
    save_dataset: Also save the position of the data iterator.
    checkpointer_cls: `Checkpointer`, `SaveBestCheckpointer` or a subclass, with
      any settings that gin or `functools.partial` has bound.
    state_transformation_fns: For the trainer to pass to each `save`.
    checkpoint_manager_cls: The class of the manager.
  """

  dtype: str | None = None
  period: int | None = None
  checkpoint_steps: Sequence[int] | None = None
  keep: int | None = None
  keep_dataset_checkpoints: int | None = None
  save_dataset: bool = False
  checkpointer_cls: CheckpointerFactory = _checkpointers.Checkpointer
  state_transformation_fns: _transformations.SaveFns = dataclasses.field(
    default_factory=list
  )
  checkpoint_manager_cls: ManagerFactory = (
    _interface.OrbaxCheckpointManagerInterface
  )

  def __post_init__(self) -> None:
    _check_choice(
      'SaveCheckpointConfig.dtype', self.dtype, (None, 'float32', 'bfloat16')
    )


@dataclasses.dataclass
class RestoreCheckpointConfig:
  """A trainer's settings for what to restore, and how.

  Attributes:
    path: One path or several.
    mode: `specific` for the checkpoint at each path; `latest` or `all` for
      those steps of the run at each path.
    assignment_map: As for `checkpoints.restore`. It also becomes the first of
      `state_transformation_fns`, so passing those on is enough. Beside other
      functions it runs as `state_utils.apply_assignment_map`, and then slots
      do not follow their parameters.
    strict: If false, stored leaves that the state lacks are left unread.
    fallback_to_scratch: Initialise what the checkpoint lacks. It needs a
      function or a map; an empty map loads whatever matches.
    dtype: The float type of the parameters; by default as stored.
    restore_dataset: Also set the position of the data iterator.
    checkpointer_cls: The class that restores.
    state_transformation_fns: As for `Checkpointer.restore`.
    checkpoint_manager_cls: The class of the manager.
  """

  path: epath.PathLike | Sequence[epath.PathLike]
  mode: str = 'latest'
  assignment_map: Sequence[tuple[str, str | None]] | None = None
  strict: bool = True
  fallback_to_scratch: bool = False
  dtype: str | None = None
  restore_dataset: bool = False
  checkpointer_cls: CheckpointerFactory = _checkpointers.Checkpointer
  state_transformation_fns: _transformations.RestoreFns = ()
  checkpoint_manager_cls: ManagerFactory = (
    _interface.OrbaxCheckpointManagerInterface
  )
  # The entry of `state_transformation_fns` that applies `assignment_map`. It is
  # a field so that `dataclasses.replace` copies it, and a new map can replace
  # that entry. The default is `...` because gin does not print that value.
  _own_fn: object = dataclasses.field(
    default=..., repr=False, compare=False, kw_only=True
  )

  def __post_init__(self) -> None:
    _check_choice(
      'RestoreCheckpointConfig.mode', self.mode, ('specific', 'latest', 'all')
    )
    _check_choice(
      'RestoreCheckpointConfig.dtype',
      self.dtype,
      (None, 'float32', 'bfloat16', 'float16'),
    )

  def __setattr__(self, name: str, value: object) -> None:
    super().__setattr__(name, value)
    both = {'assignment_map', 'state_transformation_fns'}
    if name in (*both, '_own_fn') and both <= vars(self).keys():
      self._put_map_first()

  def _put_map_first(self) -> None:
    """Makes the current `assignment_map` the first of the functions."""
    old, given = self._own_fn, self.state_transformation_fns
    new: object = ...
    if self.assignment_map is not None:
      new = _transformations.ApplyAssignmentMap(self.assignment_map)
    elif old is ...:
      return
    functions = [] if new is ... else [new]
    functions += [fn for fn in given or () if fn not in (old, new)]
    kind = list if isinstance(given, list) else tuple
    vars(self).update(state_transformation_fns=kind(functions), _own_fn=new)


@dataclasses.dataclass
class CheckpointConfig:
  """Both of a trainer's checkpoint configs.

  Attributes:
    save: How to save, if at all.
    restore: What to start from, if anything.
  """

  save: SaveCheckpointConfig | None = None
  restore: RestoreCheckpointConfig | None = None


def as_list(
  paths: epath.PathLike | Sequence[epath.PathLike] | None,
) -> list[epath.PathLike]:
  """Converts `None`, one path or a sequence of paths to a list."""
  if paths is None:
    return []
  return [paths] if isinstance(paths, str | os.PathLike) else list(paths)
