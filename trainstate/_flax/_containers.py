"""Teaches `_serialization` to take apart Flax's boxes, modules and refs."""

from typing import Any

from flax import core
import jax
import numpy as np

from trainstate._flax import _axes
from trainstate._flax import _nnx
from trainstate._tree import _serialization
from trainstate._tree._serialization import INSIDE
from trainstate._tree._serialization import Node


def register() -> None:
  """Lets state dicts and checkpoints hold Flax's objects."""
  _serialization.register(_serialization.Library(_split, _keeps_identity))


def _split(x: Any) -> Node | None:
  """Returns what a Flax ref, box or module holds, and how to rebuild it.

  The result is `None` for any other object, and for a module that is a pytree.
  """
  if _nnx.is_ref(x):
    return Node({INSIDE: x[...]}, lambda new: _as_ref(new[INSIDE]))
  if _nnx.is_module(x) and jax.tree_util.all_leaves([x]):  # `pytree=False`.
    nnx = _nnx.imported()
    graph, state = nnx.split(x)
    return Node({INSIDE: state}, lambda new: nnx.merge(graph, new[INSIDE]))
  if _axes.is_box(x):
    return _split_box(_axes.with_sharding(x))
  return None


def _keeps_identity(x: Any) -> bool:
  """Returns whether `x` has to stay one object if a tree holds it twice."""
  return _nnx.is_variable(x) or _nnx.is_module(x) or _nnx.is_ref(x)


def _as_ref(x: Any) -> Any:
  return jax.new_ref(x) if isinstance(x, jax.Array | np.ndarray) else x


def _split_box(x: Any) -> Node | None:
  """Returns what a Linen box or NNX variable holds, and how to rebuild it."""
  if _axes.is_linen_box(x):
    inside = x.value if isinstance(x, core.meta.Partitioned) else x.unbox()
    return Node({INSIDE: inside}, lambda new: x.replace_boxed(new[INSIDE]))
  node = _serialization.split_object(x)
  if node is None or not x.ref or _nnx.is_ref(_nnx.raw(x)):
    return node
  # An abstract variable has no ref, although it stands for one that does.
  return Node(
    node.children, lambda new: node.rebuild(jax.tree.map(_as_ref, new))
  )
