"""What the keys inside a training state mean, in T5X's layout and in Flax's."""

import collections
from collections.abc import Iterator, Mapping, Sequence
import functools
import sys

from trainstate._tree import _trees
from trainstate.checkpoints._core import _leaves

# NNX's variable types. A state files each variable under its type's name.
_NNX_ROLES = {
  'RngState': _leaves.RANDOM,
  'RngKey': _leaves.RANDOM,
  'RngCount': _leaves.RANDOM,
  'Cache': _leaves.CACHE,
  'Intermediate': _leaves.CACHE,
  'Perturbation': _leaves.CACHE,
}
LINEN_CACHES = ('cache', 'intermediates', 'perturbations')


def role(names: _trees.Names, params_key: str) -> str:
  """Returns the role of the leaf at `names` in a state.

  Args:
    names: The leaf's path from the state down.
    params_key: Where the state has its parameters: `target` or `params`.
  """
  top = names[0]
  if top == params_key:
    return _leaves.PARAMETER
  if top == 'opt_state' or names[:2] == ('state', 'param_states'):
    return _leaves.SLOT
  if names in (('state', 'step'), ('step',)):
    return _leaves.STEP
  if top == 'flax_mutables':
    return collection_role(names[1]) if names[1:] else _leaves.MUTABLE
  if 'batch_stats' in names and top not in ('extras', 'fields'):
    return _leaves.MUTABLE
  return _leaves.EXTRA


def path_in_model(path: str) -> str | None:
  """Returns a variable's path in its model, given its path in a state."""
  names = path.split('/')
  depth = {'target': 1, 'flax_mutables': 2}.get(names[0], len(names))
  return '/'.join(names[depth:]) or None


def collection_role(name: str) -> str:
  """Returns the role of the variables in a collection other than `params`."""
  if name in LINEN_CACHES:
    return _leaves.CACHE
  if name in _NNX_ROLES or name == 'batch_stats':
    return _NNX_ROLES.get(name, _leaves.MUTABLE)
  if nnx := sys.modules.get('flax.nnx'):
    for base in ('RngState', 'Cache', 'Intermediate'):
      if name in _subclass_names(getattr(nnx, base)):
        return _NNX_ROLES[base]
  return _leaves.MUTABLE


def _subclass_names(cls: type[object]) -> Iterator[str]:
  """Yields the names of all direct and indirect subclasses of `cls`."""
  for subclass in cls.__subclasses__():
    yield subclass.__name__
    yield from _subclass_names(subclass)


def owners(
  homes: Sequence[str], params: Sequence[str], followers: Mapping[str, int]
) -> Mapping[str, str]:
  """Finds the parameter to which each slot or extra belongs.

  Slots and averages are trees shaped like the parameters, so `0/mu/mlp/kernel`
  and `mlp/kernel/v_row` both belong to `mlp/kernel`. If a path can be read in
  two ways, as when a parameter is itself called `mu` or `v`, the reading that
  explains more of the tree is the right one.

  Args:
    homes: The path of each tree of parameters that may be mirrored.
    params: The paths of the parameters.
    followers: The paths of the slots and extras, each with the number of
      leading keys that only say where it is in the state.

  Returns:
    The owner of each follower that has exactly one. Do not change the result.
  """
  return _owners(tuple(homes), tuple(params), tuple(followers.items()))


# A restore asks this for the checkpoint and for the target, more than once.
@functools.lru_cache(32)
def _owners(
  homes: tuple[str, ...],
  params: tuple[str, ...],
  followers: tuple[tuple[str, int], ...],
) -> dict[str, str]:
  """Computes the result of `owners`, from arguments that can be hashed."""
  by_inside = collections.defaultdict(list)
  for home in homes:
    depth = len(_leaves.names_of(home))
    for path in params:
      if _leaves.is_under(path, f'{home}/' if home else ''):
        by_inside[_leaves.names_of(path)[depth:]].append((home, path))
  readings = {}
  for path, start in followers:
    names = _leaves.names_of(path)
    readings[path] = [
      ((home, names[: start + at.start], names[start + at.stop :]), param)
      for at in _trees.mirrored(names[start:], by_inside)
      for home, param in by_inside[names[start:][at]]
    ]
  support = collections.Counter(
    tree for options in readings.values() for tree, _ in options
  )
  result = {}
  for path, options in readings.items():
    most = max((support[tree] for tree, _ in options), default=0)
    best = [(tree, param) for tree, param in options if support[tree] == most]
    # The first is the longest match. Two models may offer it alike.
    if len({param for tree, param in best if tree[1:] == best[0][0][1:]}) == 1:
      result[path] = best[0][1]
  return result


def follower_depth(names: _trees.Names) -> int:
  """Returns how many leading keys lead to a state's tree of slots or extras."""
  return 2 if names[0] == 'state' else 1
