"""Checks that each gradient has its parameter's shape, and is not broadcast."""

import warnings

import jax

from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate.optimizers import _leaf_kinds


def check(params: PyTree, grads: PyTree, new_params: PyTree = None) -> None:
  """Raises `ValueError` if a gradient does not have its parameter's shape.

  Some optimizers, such as DP-SGD, take a gradient for each example. So leading
  axes are allowed, unless they show up in `new_params`.
  """
  triples = zip(
    *map(jax.tree.leaves, (params, grads)),
    jax.tree.leaves(params if new_params is None else new_params),
  )
  for index, (param, grad, new) in enumerate(triples):
    shape, given = _trees.shape_of(param), _trees.shape_of(grad)
    if given == shape or _leaf_kinds.is_integer(param):
      continue
    if given[len(given) - len(shape) :] == shape == _trees.shape_of(new):
      continue
    path = '/'.join(list(_trees.flatten(params))[index])
    message = (
      f'The gradient of `{path}` has the shape {given}, and the parameter '
      f'{shape}. Give each parameter a gradient of its own shape; average '
      'gradients that were taken for each example or each device.'
    )
    if _trees.is_array(grad):
      raise ValueError(message)
    if new_params is None:  # A Python number may be meant for every element.
      warnings.warn(message, stacklevel=3)
