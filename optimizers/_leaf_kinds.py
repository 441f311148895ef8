"""Tells the kinds of parameter apart, and hides integers from optimizers."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from trainstate._tree import _trees
from trainstate._tree._types import PyTree


def _dtype(x: Any) -> Any:
  return x.dtype if hasattr(x, 'dtype') else jnp.result_type(x)


def is_float(x: Any) -> bool:
  """Returns whether `x` holds real floating-point numbers."""
  return jnp.issubdtype(_dtype(x), jnp.floating)


def is_low_precision(x: Any) -> bool:
  """Returns whether `x` holds floats of fewer than 32 bits."""
  return is_float(x) and _dtype(x).itemsize < 4


def is_integer(x: Any) -> bool:
  """Returns whether `x` has no gradient: integers, bools, keys or `float0`."""
  return not jnp.issubdtype(_dtype(x), jnp.inexact)


def has_integers(tree: PyTree) -> bool:
  """Returns whether any leaf of `tree` has a dtype without gradients."""
  return any(map(is_integer, jax.tree.leaves(tree)))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Hidden:
  """A placeholder for an integer parameter, which optax does not see as a leaf.

  It has a shape and a dtype, because a user's mask function may read them.
  """

  shape: tuple[int, ...]
  dtype: Any

  @property
  def ndim(self) -> int:
    return len(self.shape)

  @property
  def size(self) -> int:
    return math.prod(self.shape)


def hide_integers(tree: PyTree, params: PyTree) -> PyTree:
  """Replaces the leaves of integer parameters in `tree` by placeholders.

  Optimizers then neither update them nor create slots for them. The result has
  the container types of `params`.
  """
  tree = _trees.conform(tree, params)
  if not has_integers(params):
    return tree
  return jax.tree.map(
    lambda p, x: _Hidden(jnp.shape(p), _dtype(p)) if is_integer(p) else x,
    params,
    tree,
  )


def show_integers(tree: PyTree, params: PyTree) -> PyTree:
  """Puts the integer parameters of `params` back into a tree that hid them."""
  if not has_integers(params):
    return tree
  return _trees.map_with_names(_trees.flatten(tree).get, params)
