"""Lets optax use masks and labels that were made from an `nnx.State`.

A state holds plain arrays in dicts, and optax needs a mask to have the same
containers as the parameters. So a transformation with such a mask is shown the
parameters as NNX has them. Its slots and its updates stay plain.
"""

from collections.abc import Mapping
import copy
from typing import Any, TypeAlias

import jax
import optax

from trainstate._flax import _nnx
from trainstate._tree import _trees
from trainstate._tree._types import PyTree

#: The type and the metadata of each variable, as its pytree structure.
Variables: TypeAlias = Mapping[_trees.Names, Any]


def create(optimizer_def: Any, params: PyTree, model: Any) -> Any:
  """Calls `optimizer_def.create(params)`, also if its masks were made by NNX.

  A mask is hidden inside its transformation, so only a failure reveals it.
  """
  try:
    return optimizer_def.create(params)
  except (ValueError, TypeError, AttributeError) as error:
    if not (_nnx.is_module(model) or _nnx.is_state(model)):
      raise
    try:
      return _with_variables(optimizer_def, model).create(params)
    except Exception:
      raise error from None


def _with_variables(optimizer_def: Any, model: Any) -> Any:
  """Returns a copy of a def whose optax members know the NNX variable types.

  With those they can present plain parameters to optax as an `nnx.State`.
  """
  variables = {
    tuple(map(str, path)): jax.tree.structure(x, lambda y, x=x: y is not x)
    for path, x in _nnx.variables(model)
    if _nnx.collection_of(x) == 'params'
  }
  result = copy.copy(optimizer_def)  # This copies its members too.
  pending = [result]
  for member in pending:
    if hasattr(member, '_nnx_variables'):
      member._nnx_variables = variables
    inner = [member.inner] if hasattr(member, 'inner') else []
    pending += getattr(member, 'sub_optimizers', inner)
  return result


def adapted(tx: Any, variables: Variables | None) -> Any:
  """Wraps a transformation that expects an `nnx.State` to take plain dicts.

  If `variables` is `None`, it returns `tx` unchanged.
  """
  if variables is None:
    return tx
  nnx = _nnx.imported()

  def wrapped(node: PyTree, names: _trees.Names) -> PyTree:
    if names in variables:
      return variables[names].unflatten([node])
    return {key: wrapped(x, (*names, str(key))) for key, x in node.items()}

  def as_state(tree: PyTree) -> PyTree:
    return nnx.State(wrapped(tree, ()))

  def init(params: PyTree) -> PyTree:
    return _plain(tx.init(as_state(params)))

  def update(grads: PyTree, slots: PyTree, params: PyTree, **extra: Any) -> Any:
    params = as_state(params)
    structure = jax.tree.structure(jax.eval_shape(tx.init, params))
    slots = structure.unflatten(jax.tree.leaves(slots))
    return _plain(tx.update(as_state(grads), slots, params, **extra))

  return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def _plain(tree: PyTree) -> PyTree:
  """Returns `tree` with nested dicts in place of each `nnx.State`."""
  to_dict = _nnx.imported().to_pure_dict
  return jax.tree.map(
    lambda x: to_dict(x) if _nnx.is_state(x) else x, tree, is_leaf=_nnx.is_state
  )
