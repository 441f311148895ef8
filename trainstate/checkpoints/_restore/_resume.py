"""Restores what a checkpoint has, and initialises only the rest."""

from collections.abc import Callable
import functools
from typing import Any, TypeVar
import warnings

from etils import epath
import jax
import numpy as np

from trainstate import _serialization
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._formats import _steps
from trainstate.checkpoints._mapping import _report
from trainstate.checkpoints._mapping import _rules
from trainstate.checkpoints._restore import _restore
from trainstate.checkpoints._storage import _files

T = TypeVar('T')

_PLAIN = (jax.Array, np.ndarray, np.generic, *_leaves.PYTHON_TYPES)


def restore_or_init(
  path: epath.PathLike,
  make_state: Callable[..., T],
  *args: Any,
  partitioner: Any = None,
  required: bool = False,
  step: int | None = None,
  iterator: Any = None,
  **options: Any,
) -> _restore.Restored[T]:
  """Restores the latest step, or runs `make_state(*args)` if there is none.

  The result's `restored` says which. On a restore, only the leaves that keep
  their own values are initialised. A run whose steps are all damaged raises.

  Args:
    path: A run folder, a step folder or a file. It need not exist.
    make_state: Builds the state. It is traced, as by `jax.jit`.
    *args: Its arguments.
    partitioner: Shards the state, whether it is read or initialised.
    required: Raise if there is no checkpoint, as a warm start should.
    step: As for `restore`. Naming a step makes it required.
    iterator: As for `restore`.
    **options: The other arguments of `restore`.
  """
  initializer = _Initializer(make_state, args, partitioner)
  restorer = initializer.restorer(options, iterator)
  try:
    return restorer.from_path(path, step)
  except _errors.NothingThereError as error:
    if required or step is not None:
      raise
    if _steps.find(_files.absolute(path)).numbered:
      warnings.warn(f'Starting from scratch: {error}', stacklevel=2)
  values = [
    p for p, x in restorer.flat.entries.items() if hasattr(x.value, 'shape')
  ]
  report = _report.Report(kept=values)
  return _restore.Restored(initializer.everything(), {}, None, report, None)


def from_source(
  source: _source.Source,
  make_state: Callable[[], T],
  partitioner: Any,
  **options: Any,
) -> T:
  """As `restore_or_init`, from a checkpoint that is open already."""
  initializer = _Initializer(make_state, (), partitioner)
  return initializer.restorer(options).from_source(source).state


class _Initializer:
  """A state that is abstract until some of it is asked for."""

  def __init__(
    self, make_state: Callable[..., Any], args: Any, partitioner: Any
  ):
    self._make_state, self._args = make_state, args
    self._partitioner = partitioner

  @functools.cached_property
  def target(self) -> Any:
    if self._partitioner is not None:
      return self._partitioner.abstract_init(self._make_state, *self._args)
    found = []

    def trace() -> None:
      found.append(jax.tree.map(_outlive_trace, self._make_state(*self._args)))

    try:
      jax.eval_shape(trace)
    except _Opaque:
      return self.everything()
    return found[0]

  def restorer(self, options: Any, iterator: Any = None) -> _restore.Restorer:
    rules = _rules.Rules(**options)
    target = self.target
    try:
      return _restore.Restorer(target, rules, iterator, self.all_but)
    except _errors.CheckpointError:  # A serialization handler may need values.
      return _restore.Restorer(self.everything(), rules, iterator)

  def everything(self) -> Any:
    if self._partitioner is None:
      return self._make_state(*self._args)
    return self._partitioner.init(self._make_state, *self._args)

  def all_but(self, paths: set[str]) -> Any:
    """The target with every leaf real, except those at `paths`."""
    target = self.target
    entries = _serialization.FlatTree(target).entries
    skipped = {id(entries[path].value) for path in paths}
    leaves, structure = jax.tree.flatten(target)
    shardings = {
      i: x.sharding
      for i, x in enumerate(leaves)
      if isinstance(x, jax.ShapeDtypeStruct) and id(x) not in skipped
    }
    if not shardings:
      return target

    def some(*args: Any) -> dict[int, Any]:
      made = jax.tree.leaves(self._make_state(*args))
      return {i: made[i] for i in shardings}

    # XLA drops the work for the leaves that are not returned.
    if self._partitioner is None:
      real = jax.jit(lambda: some(*self._args))()
    else:
      real = self._partitioner._init_into(shardings, some, *self._args)
    return structure.unflatten(real.get(i, x) for i, x in enumerate(leaves))


class _Opaque(Exception):
  """The state holds an object that JAX cannot look into."""


def _outlive_trace(x: Any) -> Any:
  if isinstance(x, jax.core.Tracer):
    return jax.ShapeDtypeStruct(
      x.shape, x.dtype, weak_type=jax.typeof(x).weak_type
    )
  if not isinstance(x, _PLAIN):
    raise _Opaque
  return x
