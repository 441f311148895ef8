"""Selects the parameters to train, and adapts gradients to that selection."""

from collections.abc import Callable, Sequence
import re
from typing import Any, TypeAlias
import warnings

from flax import traverse_util
import jax
import jax.numpy as jnp

from trainstate import optimizers
from trainstate._flax import _nnx
from trainstate._flax import _variables
from trainstate._tree import _static
from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate.optimizers import _leaf_kinds
from trainstate.optimizers import _multi
from trainstate.optimizers import _selection

#: A regex for a parameter's whole path, a Flax traversal, or an NNX filter.
Filter: TypeAlias = (
  _selection.Selector
  | type
  | Callable[[_nnx.Path, Any], bool]
  | Sequence['Filter']
)


def restricted(
  optimizer_def: optimizers.OptimizerDef,
  wrt: Filter,
  params: PyTree,
  model_variables: Any,
) -> optimizers.OptimizerDef:
  """Returns an optimizer that trains only the parameters that `wrt` selects."""
  leaves = _trees.flatten(params)
  if isinstance(wrt, str | re.Pattern | traverse_util.Traversal):
    paths = _selection.select(wrt, leaves)
  else:
    chosen = _filtered(wrt, params, model_variables)
    paths = [n for n in leaves if _trees.find_prefix(chosen, n) is not None]
  if not paths:
    raise ValueError(
      f'wrt={wrt!r} matches no parameter. A regex has to match a whole path, '
      f'such as {"/".join(next(iter(leaves), ()))!r}, and a type has to be '
      'that of an `nnx.Param` in the model.'
    )
  if len(paths) == len(leaves):
    return optimizer_def
  return _multi.Subset(paths, optimizer_def)


def _filtered(
  wrt: Any, params: PyTree, model_variables: Any
) -> dict[_trees.Names, Any]:
  """Returns the parameters that an NNX filter selects, by path."""
  from flax import nnx  # Its filters work on the paths of Linen models too.

  try:
    matches = nnx.filterlib.to_predicate(wrt)
  except (TypeError, ValueError):
    raise TypeError(
      f'`wrt` is {wrt!r}. Give a regex, or an NNX filter such as '
      '`nnx.LoRAParam`.'
    ) from None
  if not _variables.is_nnx(model_variables):
    return {n: x for n, x in _trees.flatten(params).items() if matches(n, x)}
  chosen = {}
  for path, variable in _nnx.variables(model_variables):
    if not matches(path, variable):
      continue
    if isinstance(variable, nnx.Param):
      chosen[tuple(map(str, path))] = variable
    elif _nnx.is_variable(variable) and not matches(
      path, nnx.Param.from_metadata(_nnx.raw(variable), variable.get_metadata())
    ):
      raise ValueError(
        f'wrt={wrt!r} selects `{"/".join(map(str, path))}`, which is a '
        f'{variable.var_type.__name__}. Only parameters are trained: derive '
        'its type from `nnx.Param`, or narrow the filter with '
        '`nnx.All(nnx.Param, ...)`.'
      )
  return chosen


def without_static(grads: PyTree, static: _static.Table) -> PyTree:
  """Returns `grads` without the entries for the model's static leaves."""
  for names, x in _trees.flatten(grads).items() if static else ():
    if isinstance(static.get(names), float) and _trees.is_array(x):
      warnings.warn(
        f'`{"/".join(names)}` has a gradient, but is a Python number, which an '
        'Equinox module does not train. To train it, make it an array; or else '
        'use `eqx.filter_grad`.',
        stacklevel=4,
      )
  return _static.removed(grads, static)


def with_frozen(
  tree: PyTree, optimizer: Any, stand_in: Callable[[Any], Any] = jnp.zeros_like
) -> PyTree:
  """Adds `stand_in(param)` to `tree` for each frozen parameter it lacks."""
  optimizer_def = getattr(optimizer, 'optimizer_def', None)
  if not isinstance(optimizer_def, optimizers.OptimizerDef):
    return tree
  params = optimizer.target
  frozen = _multi.frozen_paths(optimizer_def, params)
  # `eqx.filter_grad` gives no gradient for an array of integers.
  if len(jax.tree.leaves(tree)) < len(jax.tree.leaves(params)):
    leaves = _trees.flatten(params)
    frozen |= {n for n, x in leaves.items() if _leaf_kinds.is_integer(x)}
  if not frozen:
    return tree
  given, leaves = _trees.flatten(_static.arrays(tree)), _trees.flatten(params)
  if not frozen <= given.keys():
    filled = {n: stand_in(leaves[n]) for n in frozen - given.keys()} | given
    return _trees.from_names(filled, params)
  return tree
