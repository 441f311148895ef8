"""Defines `WeightMap`, which relates another layout of weights to ours."""

from collections.abc import Iterable, Mapping, Sequence
import json
import os
from typing import Any, TypeVar

import jax

from trainstate._tree import _types
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._core import _json
from trainstate.checkpoints._core import _patterns
from trainstate.checkpoints._mapping._rule import Rule

T = TypeVar('T')

_MAX_FILE_BYTES = 16 << 20
_JSON_KEYS = ('stored', 'ours', 'pattern', 'sizes', 'concat', 'scales', 'block')


class WeightMap:
  """How a foreign layout of weights relates to ours.

  It is read left to right by `restore` and `restore_or_init`, and right to left
  by `export`. `from_stored` and `to_stored` do the same on the devices. A rule
  that applies to nothing is no error, so one table can serve a family of
  models.

  Attributes:
    rules: The rules.
    ignore: Regexes for stored tensors that need no rule.

  Examples:
    >>> import numpy as np
    >>> from trainstate import checkpoints
    >>> stored = {f'h.{n}.weight': np.full((3, 2), n) for n in range(4)}
    >>> checkpoints.save('theirs', stored)
    >>> table = checkpoints.WeightMap([('h.{l}.weight', 'w', 'o i -> l i o')])
    >>> target = {'w': np.zeros((4, 2, 3), int)}
    >>> result = checkpoints.restore('theirs', target, weight_map=table)
    >>> result.state['w'][:, 0, 0].tolist()
    [0, 1, 2, 3]
  """

  def __init__(
    self,
    rules: Iterable[Rule | Sequence[str | None]],
    ignore: _patterns.Patterns = (),
  ):
    """Checks the table.

    Args:
      rules: `Rule`s, or tuples of a `Rule`'s first arguments.
      ignore: Regexes for whole names of stored tensors that may go unread.

    Raises:
      CheckpointError: A rule or a regex is malformed.
    """
    listed = isinstance(rules, Iterable) and not isinstance(
      rules, str | Mapping
    )
    self.rules = tuple(map(_as_rule, rules if listed else [rules]))
    self.ignore = tuple(_patterns.compile_all(ignore, 'ignore'))

  def __repr__(self) -> str:
    lines = ''.join(f'  {rule!r},\n' for rule in self.rules)
    return f'WeightMap([\n{lines}], ignore={[r.pattern for r in self.ignore]})'

  def to_stored(
    self,
    state: _types.PyTree,
    *,
    dtype: jax.typing.DTypeLike | None = None,
    allow_unused: _patterns.Patterns = (),
  ) -> dict[str, jax.Array]:
    """Computes on the devices the tensors that `export` would write.

    It copies nothing to the host. Call it under `jax.jit` to choose the
    results' shardings with `out_shardings`; otherwise they follow the state's.

    A rule's functions may use operators, NumPy's elementwise functions and
    `jax.numpy`. Arithmetic rounds as in an export. Functions such as `exp` are
    the device's own, and may differ in the last bits, and a device may flush
    subnormal numbers to zero. A value that overflows `dtype` is not an error
    here: it becomes infinite, or NaN in a type that has no infinity.

    Args:
      state: A state or another tree.
      dtype: The type for all floats; by default each keeps its own.
      allow_unused: Regexes for parameters and mutables that need no rule.

    Returns:
      The tensors by their stored names.

    Raises:
      CheckpointError: A parameter has no rule, or a rule does not fit, has
        `scales`, or has `load` without `save`.

    Examples:
      >>> import jax
      >>> from trainstate import checkpoints
      >>> table = checkpoints.WeightMap([('h.{l}.w', 'w', 'o i -> l i o')])
      >>> tensors = jax.jit(table.to_stored)({'w': jax.numpy.ones((2, 3, 4))})
      >>> {name: x.shape for name, x in tensors.items()}
      {'h.0.w': (4, 3), 'h.1.w': (4, 3)}
    """
    from trainstate.checkpoints._tools import _handover  # It imports this.

    return _handover.to_stored(self, state, dtype, allow_unused)

  def from_stored(
    self,
    tensors: Mapping[str, Any],
    state: T,
    *,
    allow_missing: _patterns.Patterns = (),
    allow_unused: _patterns.Patterns = (),
    cast: bool = False,
  ) -> T:
    """Computes on the devices the state that `restore` would give.

    It copies nothing to the host, and the notes on `to_stored` hold here too.
    The result has the shardings of `state`. Under `jax.jit` only Explicit mesh
    axes show those, so pass `out_shardings` if the mesh has Auto axes. Only if
    the tensors' mesh has another number of devices than the state's may JAX
    move the results through the host.

    Args:
      tensors: Arrays by their stored names.
      state: A state or another tree. Leaves that get filled may be abstract.
      allow_missing: Paths that keep their value if no tensor fills them.
      allow_unused: Regexes for tensors that the state need not have.
      cast: Convert between float types.

    Returns:
      `state` with the new parameters and mutables. Averages, master weights and
      any slot that the optimizer initialises from the parameters start again
      from those. Other slots keep their values.

    Raises:
      CheckpointError: The tensors differ from the state in a way that no
        argument allows.

    Examples:
      >>> import jax.numpy as jnp
      >>> from trainstate import checkpoints
      >>> table = checkpoints.WeightMap([('h.{l}.b', 'b')])
      >>> tensors = {'h.0.b': jnp.zeros(1), 'h.1.b': jnp.ones(1)}
      >>> table.from_stored(tensors, {'b': jnp.empty((2, 1))})['b'].tolist()
      [[0.0], [1.0]]
    """
    from trainstate.checkpoints._tools import _handover  # It imports this.

    return _handover.from_stored(
      self,
      tensors,
      state,
      allow_missing=allow_missing,
      allow_unused=allow_unused,
      cast=cast,
    )

  @classmethod
  def from_json(cls, path: str | os.PathLike[str]) -> 'WeightMap':
    """Reads a table from a local JSON file.

    The file holds `{"rules": [...], "ignore": [...]}`, or just the list of
    rules. A rule is `[stored, ours]`, `[stored, ours, pattern]`, or an object
    with the keys `stored`, `ours`, `pattern`, `sizes`, `concat`, `scales` and
    `block`. It cannot have functions.

    Args:
      path: The file, of at most 16 MiB.

    Returns:
      The table.

    Raises:
      CheckpointError: The file cannot be read, or holds no such table.
    """
    try:
      with open(os.fspath(path), 'rb') as stream:
        content = stream.read(_MAX_FILE_BYTES + 1)
      if len(content) > _MAX_FILE_BYTES:
        raise ValueError('It is over the limit of 16 MiB.')
      table = _json.loads(content)
      if not isinstance(table, dict):
        table = {'rules': table}
      _check_keys(table, ('rules', 'ignore'), 1)
      if not isinstance(table['rules'], list):
        raise ValueError('`rules` has to be a list.')
      return cls(map(_from_json, table['rules']), table.get('ignore') or ())
    except (OSError, TypeError, ValueError, RecursionError) as error:
      syntax = isinstance(error, json.JSONDecodeError | UnicodeDecodeError)
      cause = 'It is not JSON in UTF-8. ' if syntax else ''
      raise _errors.CheckpointError(
        f'Cannot read the weight map {path}: {cause}{error}'
      ) from None


def checked(weight_map: object) -> WeightMap:
  """Returns the `weight_map` argument, or raises if it is not a `WeightMap`."""
  if not isinstance(weight_map, WeightMap):
    raise _errors.CheckpointError(
      f'`weight_map` is a {type(weight_map).__name__}. Pass '
      '`checkpoints.WeightMap(rules)`, or `WeightMap.from_json(file)`.'
    )
  return weight_map


def _as_rule(line: object) -> Rule:
  if isinstance(line, Rule):
    return line
  if not isinstance(line, tuple | list) or len(line) not in (2, 3):
    raise _errors.CheckpointError(
      'A weight map is a list of `Rule`s, or of (stored name, our path) or '
      f'(stored name, our path, pattern) tuples, but it holds {line!r:.200}.'
    )
  return Rule(*line)


def _check_keys(
  found: Mapping[str, Any], allowed: Sequence[str], required: int
) -> None:
  """Raises unless `found` has only allowed keys, and the first `required`."""
  if not set(allowed[:required]) <= found.keys() <= set(allowed):
    raise ValueError(
      f'An object has the keys {list(found)!r:.200}. It needs '
      f'{" and ".join(allowed[:required])}, and may have '
      f'{", ".join(allowed[required:])}.'
    )


def _from_json(line: object) -> Rule:
  if not isinstance(line, dict):
    return _as_rule(line)
  _check_keys(line, _JSON_KEYS, 2)
  return Rule(**line)
