"""Reads a Flax model's variables and axis names, in each of their forms."""

from collections.abc import Mapping, Sequence
import re
import sys
from typing import Any, NamedTuple

from flax import core
from flax import traverse_util
from flax.linen import partitioning as flax_partitioning
import jax

from trainstate import _trees

_SUFFIX = '_axes'


class Variables(NamedTuple):
  params: Any
  params_axes: Any
  mutables: core.FrozenDict
  mutables_axes: Any


def read(model_variables: Any) -> Variables:
  """Separates plain arrays from axis names, and parameters from the rest."""
  collections = dict(_collections(model_variables))
  if 'params' not in collections:
    raise ValueError(
      "The model's variables have no 'params' collection, only "
      f'{sorted(map(str, collections))}. Pass the whole result of '
      "`model.init`, or {'params': params}."
    )
  axes = {
    name.removesuffix(_SUFFIX): collections.pop(name)
    for name in list(collections)
    if name.endswith(_SUFFIX)
  }
  for name, tree in collections.items():
    given = axes.get(name)
    if _has_boxes(tree):
      axes[name] = _axes_of_boxes(tree, given)
      collections[name] = unbox(tree)
  params = collections.pop('params')
  params_axes = axes.pop('params', None)
  if params_axes is not None:
    specs(params, params_axes, complete=True)
  frozen = isinstance(model_variables, core.FrozenDict)
  mutables_axes = (core.freeze(axes) if frozen else axes) or None
  return Variables(params, params_axes, core.freeze(collections), mutables_axes)


def specs(tree: Any, axes: Any, *, complete: bool = False) -> Any:
  """`tree` with a logical `PartitionSpec` or `None` for each leaf."""
  table = _names_by_path(axes)
  missing = []

  def spec(names: _trees.Names, _: Any) -> Any:
    path = '/'.join(names)
    found = table.get(path + _SUFFIX, table.get(path))
    if found is None:
      missing.append(path)
      return None
    return jax.sharding.PartitionSpec(*found)

  result = _trees.map_with_names(spec, tree)
  if complete and missing:
    paths = ', '.join(map(repr, missing))
    raise ValueError(f'Missing axis names for parameters: {{{paths}}}')
  return result


def _names_by_path(axes: Any) -> dict[str, Any]:
  def is_names(x: Any) -> bool:
    return isinstance(x, flax_partitioning.AxisMetadata | tuple)

  return {
    '/'.join(path): getattr(entry, 'names', entry)
    for path, entry in _trees.flatten(axes, is_leaf=is_names).items()
  }


def _is_box(x: Any) -> bool:
  return isinstance(x, core.meta.AxisMetadata)


def _has_boxes(tree: Any) -> bool:
  return any(map(_is_box, jax.tree.leaves(tree, is_leaf=_is_box)))


def unbox(tree: Any) -> Any:
  def inside(x: Any) -> Any:
    # `Partitioned.unbox` would also apply a constraint, which needs a mesh.
    if isinstance(x, core.meta.Partitioned):
      return unbox(x.value)
    return unbox(x.unbox()) if _is_box(x) else x

  return (
    jax.tree.map(inside, tree, is_leaf=_is_box) if _has_boxes(tree) else tree
  )


def _axes_of_boxes(tree: Any, given: Any) -> Any:
  """An axes collection for `tree`, in which unnamed leaves are replicated."""
  boxes = _trees.flatten(tree, is_leaf=_is_box)
  named = _trees.flatten_specs(specs(unbox(tree), given))
  axes = {}
  for path, leaf in boxes.items():
    names = getattr(leaf, 'names', named.get(path))
    if names is None:
      names = (None,) * len(_trees.shape_of(unbox(leaf)))
    metadata = flax_partitioning.AxisMetadata(tuple(names))
    if not path:
      return metadata
    axes[(*path[:-1], path[-1] + _SUFFIX)] = metadata
  nested = traverse_util.unflatten_dict(axes)
  return core.freeze(nested) if isinstance(tree, core.FrozenDict) else nested


def _is_nnx_state(x: Any) -> bool:
  # Whoever holds an NNX state has imported NNX; nobody else should pay for it.
  nnx = sys.modules.get('flax.nnx')
  return nnx is not None and isinstance(x, nnx.State)


def _collections(variables: Any) -> Mapping[str, Any]:
  """Linen collections; those made from NNX hold their names in boxes."""
  if not _is_nnx_state(variables):
    if not isinstance(variables, Mapping):
      raise TypeError(
        'Expected the result of `model.init` or of `nnx.state(model)`, got a '
        f'{type(variables).__name__}.'
      )
    return variables
  nnx = sys.modules['flax.nnx']
  flat = {}
  for path, variable in nnx.to_flat_state(variables):
    value = variable
    if isinstance(variable, nnx.Variable):
      value = variable.get_raw_value()
      names = variable.get_metadata().get('out_sharding')
      if names is not None:
        names = tuple(getattr(names, 'spec', names))
        padding = (None,) * (value.ndim - len(names))
        value = core.meta.Partitioned(value, names + padding)
    flat[(_nnx_collection(variable), *path)] = value
  return traverse_util.unflatten_dict(flat)


def _nnx_collection(variable: Any) -> str:
  nnx = sys.modules['flax.nnx']
  if isinstance(variable, nnx.Param):
    return 'params'
  if isinstance(variable, nnx.BatchStat):
    return 'batch_stats'
  if isinstance(variable, nnx.Variable):
    return type(variable).__name__
  return 'arrays'


def plain_params(tree: Any) -> Any:
  """Parameters or their gradients, out of their boxes or their NNX state."""
  return read(tree).params if _is_nnx_state(tree) else unbox(tree)


def plain_mutables(mutables: Any, like: Any) -> Any:
  """New mutable collections, in the kind of container that `like` is."""
  if _is_nnx_state(mutables):
    mutables = dict(unbox(_collections(mutables)))
    mutables.pop('params', None)
  if not isinstance(mutables, dict | core.FrozenDict):
    return mutables
  frozen = isinstance(like, core.FrozenDict)
  new = (core.freeze if frozen else core.unfreeze)(unbox(mutables))
  paths = _trees.flatten(new).keys()
  same = paths and paths == _trees.flatten(like).keys()
  return _trees.conform(new, like) if same else new


def fill_nnx(like: Any, collections: Mapping[str, Any]) -> Any:
  """The NNX state `like`, holding the values of `collections`."""
  if not _is_nnx_state(like):
    raise TypeError(
      f'Expected an `nnx.State`, got a {type(like).__name__}. Pass the second '
      'result of `nnx.split(model)`; an abstract model will do.'
    )
  nnx = sys.modules['flax.nnx']

  def fill(path: tuple[Any, ...], variable: Any) -> Any:
    value: Any = collections
    try:
      for key in (_nnx_collection(variable), *path):
        value = value[key]
    except KeyError:
      raise ValueError(
        f'The state has no value for `{"/".join(map(str, path))}`. Pass the '
        'NNX state of the model that it was created from.'
      ) from None
    treedef = jax.tree.structure(variable)
    return treedef.unflatten(jax.tree.leaves(value))

  return nnx.map_state(fill, like)


def override_params_axes_names(
  model_variables: Any,
  params_axes_names_override: Sequence[tuple[str, Sequence[str]]] = (),
) -> core.FrozenDict:
  """Adds or replaces the axis names of the parameters that a regex matches.

  Args:
    model_variables: The result of `model.init`.
    params_axes_names_override: `(regex, names)` pairs. The first regex that
      matches a parameter's whole path gives its names.

  Returns:
    The variables, frozen, with the changed `params_axes`.
  """
  variables = core.unfreeze(model_variables)
  axes = traverse_util.flatten_dict(variables.get('params_axes', {}))
  params = traverse_util.flatten_dict(variables['params'])
  for keys, param in params.items():
    path = '/'.join(map(str, keys))
    for pattern, names in params_axes_names_override:
      if not re.fullmatch(pattern, path):
        continue
      rank = unbox(param).ndim
      if len(names) != rank:
        raise ValueError(
          f'Provided axis name override for {path} does not match param rank '
          f'({rank}): {names}'
        )
      if isinstance(param, core.meta.Partitioned):
        params[keys] = param.replace(names=tuple(names))
      else:
        axes.pop(keys, None)
        metadata = flax_partitioning.AxisMetadata(tuple(names))
        axes[(*keys[:-1], f'{keys[-1]}{_SUFFIX}')] = metadata
      break
  variables['params'] = traverse_util.unflatten_dict(params)
  if axes:
    variables['params_axes'] = traverse_util.unflatten_dict(axes)
  return core.freeze(variables)
