"""T5X's checkpoint configs, and the initializer that acts on them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
import dataclasses
import functools
import inspect
import os
from typing import Any
import warnings

from etils import epath
import jax

from trainstate import state_utils
from trainstate import train_state
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._formats import _steps
from trainstate.checkpoints._restore import _read
from trainstate.checkpoints._storage import _files
from trainstate.checkpoints._t5x import _checkpointers


def _check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
  if value not in choices:
    raise ValueError(f'`{name}` must be one of {choices}. Got {value!r}.')


@dataclasses.dataclass
class SaveCheckpointConfig:
  """A trainer's settings for its checkpointer."""

  dtype: str | None = None
  period: int | None = None
  checkpoint_steps: Sequence[int] | None = None
  keep: int | None = None
  keep_dataset_checkpoints: int | None = None
  save_dataset: bool = False
  checkpointer_cls: Any = _checkpointers.Checkpointer
  state_transformation_fns: Sequence[Any] = dataclasses.field(
    default_factory=list
  )
  checkpoint_manager_cls: Any = _checkpointers.OrbaxCheckpointManagerInterface

  def __post_init__(self) -> None:
    _check_choice(
      'SaveCheckpointConfig.dtype', self.dtype, (None, 'float32', 'bfloat16')
    )


@dataclasses.dataclass
class RestoreCheckpointConfig:
  """Says what `TrainStateInitializer` restores, and how.

  Attributes:
    path: One path or several.
    mode: `specific` for the checkpoint at each path; `latest` or `all` for
      those steps of the run at each path.
    assignment_map: As for `checkpoints.restore`. Beside transformation
      functions it runs first, as `state_utils.apply_assignment_map`, and then
      slots do not follow their parameters.
    strict: If false, stored leaves that the state lacks are left unread.
    fallback_to_scratch: Initialise what the checkpoint lacks.
    dtype: The float type of the parameters; by default as stored.
    restore_dataset: Also set the data iterator.
    checkpointer_cls: The class that restores.
    state_transformation_fns: As for `Checkpointer.restore`.
    checkpoint_manager_cls: For trainers that use a manager.
  """

  path: Any
  mode: str = 'latest'
  assignment_map: Sequence[tuple[str, str | None]] | None = None
  strict: bool = True
  fallback_to_scratch: bool = False
  dtype: str | None = None
  restore_dataset: bool = False
  checkpointer_cls: Any = _checkpointers.Checkpointer
  state_transformation_fns: Sequence[Any] = ()
  checkpoint_manager_cls: Any = _checkpointers.OrbaxCheckpointManagerInterface

  def __post_init__(self) -> None:
    _check_choice(
      'RestoreCheckpointConfig.mode', self.mode, ('specific', 'latest', 'all')
    )
    _check_choice(
      'RestoreCheckpointConfig.dtype',
      self.dtype,
      (None, 'float32', 'bfloat16', 'float16'),
    )


@dataclasses.dataclass
class CheckpointConfig:
  """Both of a trainer's checkpoint configs."""

  save: SaveCheckpointConfig | None = None
  restore: RestoreCheckpointConfig | None = None


class TrainStateInitializer:
  """Makes a sharded state, from scratch or from checkpoints.

  Attributes:
    global_train_state_shape: The state, abstract.
    train_state_axes: Its mesh axes.
  """

  def __init__(
    self,
    optimizer_def: Any,
    init_fn: Callable[..., Any],
    input_shapes: Mapping[str, Any],
    partitioner: Any,
    input_types: Mapping[str, Any] | None = None,
  ):
    """`init_fn` gets the keywords `rng`, `input_shapes` and `input_types`."""

    def make_state(rng: jax.Array) -> Any:
      variables = init_fn(
        rng=rng, input_shapes=input_shapes, input_types=input_types
      )
      return train_state.TrainState.create(optimizer_def, variables)

    self._make_state, self._partitioner = make_state, partitioner
    shape = partitioner.abstract_init(make_state, jax.random.PRNGKey(0))
    self.global_train_state_shape = shape
    self.train_state_axes = partitioner.get_mesh_axes(shape)

  def from_scratch(self, init_rng: jax.Array) -> Any:
    """A new state."""
    return self._partitioner.init(self._make_state, init_rng)

  def from_checkpoints(
    self,
    restore_cfgs: Sequence[RestoreCheckpointConfig],
    ds_iter: Any = None,
    init_rng: jax.Array | None = None,
  ) -> Iterator[tuple[Any, str]]:
    """Yields `(state, path)` for the first config that finds any checkpoint."""
    for config in restore_cfgs:
      restore = functools.partial(self._restore, config, ds_iter, init_rng)
      single = isinstance(config.path, str | os.PathLike)
      found = False
      for path in [config.path] if single else config.path:
        for result in _each(path, config.mode, restore):
          found = True
          yield result
      if found:
        return

  def from_checkpoint(
    self,
    ckpt_cfgs: Sequence[RestoreCheckpointConfig],
    *,
    ds_iter: Any = None,
    init_rng: jax.Array | None = None,
  ) -> Any:
    """The one state that the configs find, or `None`."""
    results = self.from_checkpoints(ckpt_cfgs, ds_iter, init_rng)
    state, _ = next(results, (None, None))
    if next(results, None) is not None:
      raise _errors.CheckpointError(
        'Expected at most 1 checkpoint, and the config finds several. Use '
        "`from_checkpoints`, or one path with the mode 'latest'."
      )
    return state

  def from_checkpoint_or_scratch(
    self,
    ckpt_cfgs: Sequence[RestoreCheckpointConfig],
    *,
    init_rng: jax.Array,
    ds_iter: Any = None,
  ) -> Any:
    """The one state that the configs find, or else a new one."""
    state = self.from_checkpoint(ckpt_cfgs, ds_iter=ds_iter, init_rng=init_rng)
    return self.from_scratch(init_rng) if state is None else state

  def _restore(
    self, config: RestoreCheckpointConfig, ds_iter: Any, rng: Any, path: Any
  ) -> tuple[Any, str]:
    functions = list(config.state_transformation_fns)
    renames = config.assignment_map
    if config.fallback_to_scratch and (
      rng is None or not (functions or renames)
    ):
      raise _errors.CheckpointError(
        '`fallback_to_scratch` needs an `init_rng`, and an `assignment_map` or '
        '`state_transformation_fns`.'
      )
    checkpointer = config.checkpointer_cls(
      train_state=self.global_train_state_shape,
      partitioner=self._partitioner,
      checkpoints_dir='',
      dataset_iterator=ds_iter if config.restore_dataset else None,
      restore_dtype=config.dtype,
    )
    options: dict[str, Any] = {}
    # A subclass written for T5X knows nothing of our rules.
    if (
      functions
      or 'options' not in inspect.signature(checkpointer.restore).parameters
    ):
      if renames:
        rename = state_utils.apply_assignment_map
        functions.insert(0, functools.partial(rename, assignment_map=renames))
      if not config.strict:
        functions.append(state_utils.intersect_state)
    else:
      options['assignment_map'] = renames or ()
      options['allow_unused'] = () if config.strict else '.*'
    if config.fallback_to_scratch:
      options['fallback_state'] = self.from_scratch(rng).state_dict()
    state = checkpointer.restore(
      path=os.fspath(path), state_transformation_fns=functions, **options
    )
    return state, os.fspath(path)


def _each(
  path: epath.PathLike, mode: str, restore: Callable[[Any], Any]
) -> Iterator[Any]:
  """Restores the checkpoints that `path` means in this mode."""
  root = _files.absolute(path)
  if mode == 'specific':
    yield restore(path)
  elif mode == 'all' and (steps := _steps.finished(root)):
    yield from map(restore, steps.values())
  else:
    try:
      yield _read.with_checkpoint(
        root, None, lambda source: restore(source.path)
      )
    except _errors.NothingThereError as error:
      if _files.stat(root) is None or _steps.find(root).numbered:
        warnings.warn(f'Found nothing to restore: {error}', stacklevel=3)
