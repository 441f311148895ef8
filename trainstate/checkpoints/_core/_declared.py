"""Finds each leaf's role, such as parameter or slot, from a tree's types.

In our states, the role follows from the leaf's place in the state dict. Flax's
`TrainState`, NNX's types and optax's states each have a rule of their own.
"""

from collections.abc import Mapping
import sys
from typing import NamedTuple

import jax

from trainstate._tree import _serialization
from trainstate.checkpoints._core import _guess
from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _state_keys

Leaves = Mapping[str, _leaves.Leaf]
_FOLLOWERS = (_leaves.SLOT, _leaves.EXTRA)


class Declared(NamedTuple):
  """The role of each leaf, and the parameter that owns each slot, by path."""

  roles: dict[str, str]
  owners: dict[str, str]


def declare(flat: _serialization.FlatTree, leaves: Leaves) -> Declared:
  """Returns the roles and owners that follow from the types in a tree.

  Args:
    flat: The tree.
    leaves: A description of each of its entries.
  """
  parts = _parts(flat)
  guess = _guess.Guess(leaves) if parts and () not in parts else None
  result = Declared({}, {})
  loose: dict[_leaves.Keys, dict[str, str]] = {}
  for keys, paths in parts.items():
    node = flat.nodes[keys]
    params_key = _params_key(node, paths, flat, len(keys))
    if params_key:
      roles = _state_roles(flat, paths, len(keys), params_key)
    elif _serialization.is_state(node):
      roles = _interface_roles(flat, paths, node)
    else:
      roles = {path: _loose_role(flat, path, len(keys)) for path in paths}
    if guess and _is_copy(guess, leaves, keys, roles):
      continue
    for path, role in roles.items():
      may_be_key = role in (_leaves.MUTABLE, _leaves.EXTRA)
      if may_be_key and _guess.is_random(path, leaves[path]):
        roles[path] = _leaves.RANDOM
    result.roles.update(roles)
    if params_key:
      result.owners.update(_state_owners(leaves, roles, keys, params_key))
    else:
      loose[keys] = roles
  result.owners.update(_loose_owners(flat, loose))
  return result


def _is_a(node: object, module: str, *names: str) -> bool:
  """Returns whether `node` is an instance of a named class of `module`."""
  # If such an object exists, its module is loaded, so we need not import it.
  found = sys.modules.get(module)
  return found is not None and any(
    isinstance(node, getattr(found, name, ())) for name in names
  )


def is_flax_state(node: object) -> bool:
  """Returns whether `node` is the `TrainState` of Linen or of NNX."""
  return _is_a(node, 'flax.training.train_state', 'TrainState') or _is_a(
    node, 'flax.nnx', 'TrainState'
  )


def _is_optax_state(node: object) -> bool:
  cls = type(node)
  return cls.__module__.startswith('optax.') and cls.__name__.endswith('State')


def _declares(node: object) -> bool:
  """Returns whether a node's type determines the roles of its leaves."""
  return type(node) is not dict and (
    _serialization.is_state(node)
    or is_flax_state(node)
    or _is_optax_state(node)
    or _is_a(node, 'flax.nnx', 'State', 'Pytree', 'Variable')
  )


def _parts(flat: _serialization.FlatTree) -> dict[_leaves.Keys, list[str]]:
  """Returns the outermost nodes that declare roles, with the paths in each."""
  if _declares(flat.nodes.get(())):
    return {(): list(flat.entries)}
  found = {keys for keys, node in flat.nodes.items() if _declares(node)}
  depths = sorted({len(keys) for keys in found})
  parts: dict[_leaves.Keys, list[str]] = {}
  for path, entry in flat.entries.items():
    for depth in depths:
      if entry.keys[:depth] in found:
        parts.setdefault(entry.keys[:depth], []).append(path)
        break
  return parts


def _params_key(
  node: object, paths: list[str], flat: _serialization.FlatTree, depth: int
) -> str | None:
  """Returns the key of a T5X or Flax state's parameters, and else `None`."""
  if is_flax_state(node):
    key = 'params'
  elif _serialization.is_state(node):
    key = 'target'
  else:
    return None
  tops = {flat.entries[path].keys[depth : depth + 1] for path in paths}
  # A class of the user's may have a state dict with a `target` of another kind.
  foreign = key == 'target' and ('state',) not in tops
  return key if (key,) in tops and not foreign else None


def _state_roles(
  flat: _serialization.FlatTree, paths: list[str], depth: int, params_key: str
) -> dict[str, str]:
  """Returns the role of each leaf of a state with T5X's or Flax's layout."""
  roles = {}
  for path in paths:
    role = _state_keys.role(_leaves.names_of(path)[depth:], params_key)
    # Flax's states hold NNX's variables as they are, in any field.
    if params_key == 'params' and role != _leaves.SLOT:
      own = _variable_role(flat, flat.entries[path].keys)
      if own in (_leaves.MUTABLE, _leaves.RANDOM, _leaves.CACHE):
        trained = (role, own) == (_leaves.PARAMETER, _leaves.MUTABLE)
        role = role if trained else own
    roles[path] = role
  return roles


def _interface_roles(
  flat: _serialization.FlatTree, paths: list[str], state: object
) -> dict[str, str]:
  """Returns the roles in a custom state, from attributes such as `params`.

  Each leaf of the state dict is looked up by identity in those attributes.
  """
  by_id = {}
  for name, role in (
    ('flax_mutables', _leaves.MUTABLE),
    ('step', _leaves.STEP),
    ('param_states', _leaves.SLOT),
    ('params', _leaves.PARAMETER),
  ):
    try:
      part = getattr(state, name, None)
    except NotImplementedError:
      continue
    by_id.update({id(leaf): role for leaf in jax.tree.leaves(part)})
  roles = {
    p: by_id.get(id(flat.entries[p].value), _leaves.EXTRA) for p in paths
  }
  # If the state dict holds copies, nothing matches, and roles are guessed.
  return roles if _leaves.PARAMETER in roles.values() else {}


def _variable_role(
  flat: _serialization.FlatTree, keys: _leaves.Keys
) -> str | None:
  """Returns the role of the NNX variable that holds a leaf, if there is one."""
  nnx = sys.modules.get('flax.nnx')
  if nnx is None:
    return None
  for depth in reversed(range(len(keys))):
    node = flat.nodes.get(keys[:depth])
    if not isinstance(node, nnx.Variable):
      continue
    if isinstance(node, nnx.Param):
      return _leaves.PARAMETER
    if isinstance(node, nnx.OptState):
      counts = keys[depth - 1 : depth] == ('step',) and 'opt_state' not in keys
      return _leaves.STEP if counts else _leaves.SLOT
    return _state_keys.collection_role(type(node).__name__)
  return None


def _loose_role(flat: _serialization.FlatTree, path: str, depth: int) -> str:
  """Returns the role of a leaf in an NNX container or in an optax state."""
  keys = flat.entries[path].keys
  above = (flat.nodes.get(keys[:n]) for n in range(depth, len(keys)))
  if any(map(_is_optax_state, above)):
    return _leaves.SLOT
  return _variable_role(flat, keys) or (
    _leaves.SLOT if 'opt_state' in keys[depth:] else _leaves.MUTABLE
  )


def _is_copy(
  guess: _guess.Guess,
  leaves: Leaves,
  keys: _leaves.Keys,
  roles: Mapping[str, str],
) -> bool:
  """Returns whether the parameters at `keys` are only a copy of the model's.

  An example is a moving average that a plain dict holds beside the model.
  """
  params = [p for p, role in roles.items() if role == _leaves.PARAMETER]
  if not params or guess.role(params[0]) not in _FOLLOWERS:
    return False
  root = guess.root_of(params[0])
  if root is None or len(root) >= len(keys):
    return root is None
  own = '/'.join((*root, guess.roots[root]))
  inside = '/'.join(_leaves.names_of(params[0])[len(root) + 1 :])
  return root in guess.states or f'{own}/{inside}' in leaves


def _state_owners(
  leaves: Leaves, roles: Mapping[str, str], keys: _leaves.Keys, params_key: str
) -> Mapping[str, str]:
  """Returns the parameter that each slot or extra of one state belongs to."""
  params, followers, depth = [], {}, len(keys)
  for path, role in roles.items():
    if role == _leaves.PARAMETER and leaves[path].kind != 'none':
      params.append(path)
    elif role in _FOLLOWERS:
      top = (str(leaves[path].keys[depth]),)
      followers[path] = depth + _state_keys.follower_depth(top)
  home = _serialization.path_of((*keys, params_key))
  return _state_keys.owners([home], params, followers)


def _loose_owners(
  flat: _serialization.FlatTree,
  parts: Mapping[_leaves.Keys, Mapping[str, str]],
) -> Mapping[str, str]:
  """Returns each slot's parameter, for optimizers beside their models."""
  roles = {path: r for part in parts.values() for path, r in part.items()}
  slots = {path: 0 for path, role in roles.items() if role == _leaves.SLOT}
  if not slots:
    return {}
  # A module may hold both a model and its optimizer.
  homes = [k for k in flat.nodes if k in parts or k[:-1] in parts]
  params = [path for path, role in roles.items() if role == _leaves.PARAMETER]
  return _state_keys.owners(
    [_serialization.path_of(keys) for keys in homes], params, slots
  )
