"""Says along which dimensions Adafactor factors a parameter."""

from collections.abc import Mapping, Sequence
import enum
import re
from typing import Any, NamedTuple

from flax import core

from trainstate._tree import _trees
from trainstate._tree._types import PyTree


class FactorDim(enum.Enum):
  """What a dimension is to Adafactor's estimate of the second moment.

  `ROW` and `COLUMN` dimensions are averaged over in turn. Each position along a
  `BATCH` dimension, such as a layer, is treated as a parameter of its own.
  `NONE` marks a dimension of a parameter that is not factored.
  """

  NONE = None
  BATCH = 1
  ROW = 2
  COLUMN = 3


class _Heuristic(enum.Enum):
  RULE = 'HEURISTIC_RULE'


#: Factor a matrix if both of its sides reach `min_dim_size_to_factor`.
HEURISTIC_RULE = _Heuristic.RULE

_BY_NAME = {
  'row': FactorDim.ROW,
  'col': FactorDim.COLUMN,
  'column': FactorDim.COLUMN,
  'batch': FactorDim.BATCH,
  'none': FactorDim.NONE,
  'unfactorized': FactorDim.NONE,
}


def factor_name_to_factordim(name: str | FactorDim | None) -> FactorDim | None:
  """Converts a name such as `'row'` to its `FactorDim`.

  Args:
    name: `row`, `col`, `column`, `batch`, `none` or `unfactorized`.

  Returns:
    The `FactorDim`. A `name` that is not a string is returned as it is.

  Raises:
    ValueError: If the string is none of those.
  """
  if not isinstance(name, str):
    return name
  if name.lower() not in _BY_NAME:
    raise ValueError(
      f'{name!r} names no factor dimension. Use one of {", ".join(_BY_NAME)}.'
    )
  return _BY_NAME[name.lower()]


def standard_logical_factor_rules() -> core.FrozenDict:
  """Returns the `FactorDim` of each of T5's logical axes."""
  axes = {
    FactorDim.ROW: 'embed',
    FactorDim.COLUMN: (
      'vocab mlp heads kv joined_kv q_wi_fused o_wo_fused multiquery_heads '
      'kv_fused mlp_activations'
    ),
    FactorDim.BATCH: 'layers stack',
    FactorDim.NONE: 'relpos_buckets layer_norm_scale',
  }
  return core.freeze(
    {name: part for part, names in axes.items() for name in names.split()}
  )


class HParamMap:
  """A hyperparameter with a value for each parameter, chosen by its path.

  Args:
    rules: `(regex, value)` pairs. The first regex found in a path decides.

  Examples:
    >>> from trainstate import adafactor
    >>> relative = adafactor.HParamMap([('bias', False), ('.*', True)])
    >>> relative['mlp/bias'], relative['mlp/kernel']
    (False, True)
  """

  def __init__(self, rules: Sequence[tuple[str, Any]]):
    self._rules = [(re.compile(regex), value) for regex, value in rules]

  def __getitem__(self, key: str) -> Any:
    """Returns the value for a path, or raises `KeyError` if no rule matches."""
    for regex, value in self._rules:
      if regex.search(key):
        return value
    raise KeyError(f"No rule matches '{key}'. End the rules with '.*'.")

  def __call__(self, params: PyTree) -> PyTree:
    """Looks up every parameter.

    Args:
      params: The parameters.

    Returns:
      A tree like `params`, with each parameter's value.
    """
    return _trees.map_with_names(lambda names, _: self['/'.join(names)], params)

  def __eq__(self, other: object) -> bool:
    return isinstance(other, HParamMap) and self._rules == other._rules

  def __hash__(self) -> int:
    return hash(tuple(regex for regex, _ in self._rules))


def rule_from_axes(
  path: str, axes: Any, logical_rules: Mapping[Any, Any]
) -> Any:
  """Returns a parameter's Adafactor factor rule, given its logical axis names.

  Raises `ValueError` if `logical_rules` lacks one of the names.
  """
  if axes is None:
    return HEURISTIC_RULE
  for name in axes:
    if name is not None and name not in logical_rules:
      raise ValueError(
        f"Adafactor has no rule for the axis '{name}' of `{path}`. Add it to "
        "`logical_factor_rules` as 'row', 'column', 'batch' or 'none'."
      )
  rule = [FactorDim(logical_rules.get(name)) for name in axes]
  if FactorDim.ROW in rule and FactorDim.COLUMN in rule:
    return tuple(rule)
  return tuple(x if x is FactorDim.BATCH else FactorDim.NONE for x in rule)


class Factoring(NamedTuple):
  """The dimensions of a parameter, grouped by how Adafactor treats them.

  `rows` and `columns` are empty if it is not factored. `unbatched` has all the
  dimensions that are not `BATCH`.
  """

  rows: tuple[int, ...]
  columns: tuple[int, ...]
  unbatched: tuple[int, ...]


def factoring(
  path: str, shape: tuple[int, ...], rule: Any, min_dim_size: int
) -> Factoring:
  """Returns the row and column dimensions by which a parameter is factored.

  Raises `ValueError` if the factor rule does not fit the shape.
  """
  dims = tuple(range(len(shape)))
  if rule is None:
    return Factoring((), (), dims)
  if rule is not HEURISTIC_RULE:
    rule = [FactorDim(factor_name_to_factordim(x)) for x in rule]
    if len(rule) != len(shape):
      raise ValueError(
        f'`{path}` has shape {shape}, but its axis names or its factor rule '
        f'are for rank {len(rule)}. Give one for each dimension.'
      )
    if len(shape) > 2 or FactorDim.BATCH in rule:
      return _explicit(path, rule)
  if len(shape) > 2:
    raise ValueError(
      f'`{path}` has shape {shape}, and Adafactor cannot guess how to factor '
      'more than two dimensions. Pass `logical_factor_rules` or `factor_map`.'
    )
  if len(shape) < 2 or min(shape) < min_dim_size:
    return Factoring((), (), dims)
  shorter = int(shape[1] < shape[0])
  return Factoring((shorter,), (1 - shorter,), dims)


def _explicit(path: str, rule: list[FactorDim]) -> Factoring:
  """Returns the factoring for a rule with a `FactorDim` for each dimension."""

  def where(*parts: FactorDim) -> tuple[int, ...]:
    return tuple(i for i, part in enumerate(rule) if part in parts)

  rows, columns = where(FactorDim.ROW), where(FactorDim.COLUMN)
  unbatched = where(FactorDim.ROW, FactorDim.COLUMN, FactorDim.NONE)
  if not (rows and columns):
    return Factoring((), (), unbatched)
  if where(FactorDim.NONE):
    raise ValueError(
      f'The factor rule of `{path}`, ({", ".join(x.name for x in rule)}), '
      'mixes NONE with ROW and COLUMN. Make that dimension one of those two, '
      'or BATCH.'
    )
  return Factoring(rows, columns, unbatched)
