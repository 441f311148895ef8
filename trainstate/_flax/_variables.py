"""Reads a Flax model's variables and axis names, in each of their forms."""

from collections.abc import Mapping, Sequence
import re
from typing import Any, NamedTuple

from flax import core
from flax import traverse_util
from flax.linen import partitioning as flax_partitioning
import jax

from trainstate._flax import _axes
from trainstate._flax import _nnx
from trainstate._tree import _serialization
from trainstate._tree import _static
from trainstate._tree import _trees
from trainstate._tree._types import PyTree

#: The collection of Flax's fp8 layers, whose "gradient" is its next value.
OVERWRITTEN = '_overwrite_with_gradient'


class Variables(NamedTuple):
  """A model's variables, separated into the parts that a state keeps."""

  params: PyTree
  params_axes: PyTree
  mutables: core.FrozenDict
  mutables_axes: PyTree
  static: _static.Table  # The leaves in whose place `params` has `None`.


def read(model_variables: Any) -> Variables:
  """Separates a model's variables into parameters, mutables and axis names."""
  if _is_other_model(model_variables):
    model_variables = {'params': model_variables}
  collections = dict(_collections(model_variables))
  if 'params' not in collections:
    raise ValueError(
      "The model's variables have no 'params' collection, only "
      f'{sorted(map(str, collections))}. Pass the whole result of '
      "`model.init`, {'params': params}, or a module with an `nnx.Param`."
    )
  axes = {
    name.removesuffix(_axes.SUFFIX): collections.pop(name)
    for name in list(collections)
    if name.endswith(_axes.SUFFIX)
  }
  for name, tree in collections.items():
    if _has_boxes(tree):
      axes[name] = _axes_of_boxes(tree, axes.get(name))
      collections[name] = unbox(tree)
  static = _static.find(collections['params'])
  params = _static.removed(collections.pop('params'), static)
  params_axes = axes.pop('params', None)
  if params_axes is not None:
    named = _axes.in_collection(params, params_axes)
    if missing := [n for n in _trees.flatten(params) if n not in named]:
      paths = ', '.join(repr('/'.join(names)) for names in missing)
      raise ValueError(f'Missing axis names for parameters: {{{paths}}}')
  frozen = isinstance(model_variables, core.FrozenDict)
  mutables_axes = (core.freeze(axes) if frozen else axes) or None
  return Variables(
    params, params_axes, core.freeze(collections), mutables_axes, static
  )


def _is_other_model(x: Any) -> bool:
  """Returns whether `x` is a non-Flax model, such as an Equinox module."""
  # A tuple or a list is more likely the result of `nnx.split` than a model.
  if isinstance(x, Mapping) or type(x) in (tuple, list) or is_nnx(x):
    return False
  return not jax.tree_util.treedef_is_leaf(jax.tree.structure(x))


def _has_boxes(tree: PyTree) -> bool:
  is_box = _axes.is_linen_box
  return any(map(is_box, jax.tree.leaves(tree, is_leaf=is_box)))


def unbox(tree: PyTree) -> PyTree:
  """Returns the tree with each Linen box replaced by the value inside it."""

  def inside(x: Any) -> Any:
    # `Partitioned.unbox` would also apply a constraint, which needs a mesh.
    if isinstance(x, core.meta.Partitioned):
      return unbox(x.value)
    return unbox(x.unbox()) if _axes.is_linen_box(x) else x

  if not _has_boxes(tree):
    return tree
  return jax.tree.map(inside, tree, is_leaf=_axes.is_linen_box)


def _axes_of_boxes(tree: PyTree, given: PyTree) -> PyTree:
  """Builds an axes collection such as `params_axes` from the boxes in `tree`.

  A leaf without a box gets its names from the collection `given`, or else is
  replicated.
  """
  named = _axes.in_collection(unbox(tree), given)
  table = {}
  for path, node in _trees.flatten(tree, is_leaf=_axes.is_linen_box).items():
    if (axes := _axes.of_box(node)) is not None:
      table[path] = axes
      continue
    for below, leaf in _trees.flatten(unbox(node)).items():
      unnamed = _axes.Axes((None,) * len(_trees.shape_of(leaf)))
      table[path + below] = named.get(path + below, unnamed)
  nested = _axes.to_collection(table)
  return core.freeze(nested) if isinstance(tree, core.FrozenDict) else nested


def is_nnx(x: object) -> bool:
  """Returns whether `x` is an NNX module or an `nnx.State`."""
  return _nnx.is_state(x) or _nnx.is_module(x)


def _collections(variables: Any) -> Mapping[str, PyTree]:
  """Returns Linen or NNX variables as a mapping of Linen collections.

  An NNX variable that has axis names becomes a box.
  """
  if not is_nnx(variables):
    if not isinstance(variables, Mapping):
      raise TypeError(
        'Expected the result of `model.init`, an `nnx.Module` or an '
        f'`nnx.State`, got a {type(variables).__name__}. Pass any other '
        "pytree as {'params': model}."
      )
    return variables
  flat = {}
  for path, variable in _nnx.variables(variables):
    value, axes = _nnx.value_of(variable), _axes.of_box(variable)
    key = (_nnx.collection_of(variable), *path)
    flat[key] = value if axes is None else _axes.Box(value, axes)
  return traverse_util.unflatten_dict(flat)


def plain_collections(variables: Any) -> dict[str, PyTree]:
  """Converts Linen or NNX variables to collections of unboxed arrays."""
  return dict(unbox(_collections(variables)))


def split_gradients(grads: Any) -> tuple[PyTree, PyTree]:
  """Separates the parameters' gradients from the next values of fp8 scales.

  Both are unboxed. The second result is `None` for a model without fp8 layers.
  """
  with_fp8 = isinstance(grads, Mapping) and {'params', OVERWRITTEN} <= {*grads}
  if not (with_fp8 or is_nnx(grads)):
    return unbox(grads), None
  collections = plain_collections(grads)
  return collections.get('params', {}), collections.get(OVERWRITTEN)


def plain_params(tree: Any) -> PyTree:
  """Returns parameters or gradients as a tree of unboxed arrays.

  An NNX module is returned as it is.
  """
  return (
    tree if _nnx.is_module(tree) else _static.arrays(split_gradients(tree)[0])
  )


def with_keys_of(like: PyTree, tree: PyTree) -> PyTree:
  """Converts a state dict back to the containers and key types of `like`.

  A state dict has strings where there were integer keys, and dicts where there
  were lists or other nodes. If `tree` is not a state dict with the paths of
  `like`, it is returned as it is.
  """
  if not isinstance(tree, dict | core.FrozenDict) or not jax.tree.leaves(like):
    return tree
  have, want = (jax.tree.structure(core.unfreeze(x)) for x in (tree, like))
  if have == want or _trees.flatten(tree).keys() != _trees.flatten(like).keys():
    return tree
  return _trees.conform(tree, like)


def plain_mutables(mutables: Any, like: PyTree) -> PyTree:
  """Returns the collections besides 'params', in the containers of `like`."""
  if is_nnx(mutables):
    mutables = plain_collections(mutables)
  if not isinstance(mutables, dict | core.FrozenDict):
    return mutables
  if 'params' in mutables:  # Linen returns them too, with `mutable=True`.
    mutables, _ = core.pop(mutables, 'params')
  frozen = isinstance(like, core.FrozenDict)
  new = (core.freeze if frozen else core.unfreeze)(unbox(mutables))
  paths = _trees.flatten(new).keys()
  same = paths and paths == _trees.flatten(like).keys()
  return _trees.conform(new, like) if same else new


def value_at(collections: PyTree, collection: str, path: _nnx.Path) -> PyTree:
  """Looks up the value of an NNX variable in a state's collections.

  Integer keys also match as strings, which is how a state dict has them.
  """
  value = collections
  for key in (collection, *path):
    if not isinstance(value, Mapping) or not {key, str(key)} & value.keys():
      raise ValueError(
        f'The state has no value for `{_serialization.path_of(path)}` in '
        f"'{collection}'. It needs all the variables of its model."
      )
    value = value[key if key in value else str(key)]
  return core.unfreeze(value) if isinstance(value, core.FrozenDict) else value


def fill_nnx(like: Any, collections: Mapping[str, PyTree]) -> Any:
  """Returns the `nnx.State` `like`, with the values in `collections`."""
  if not _nnx.is_state(like):
    raise TypeError(
      f'Expected an `nnx.State`, got a {type(like).__name__}. Pass the second '
      'result of `nnx.split(model)`; an abstract model will do.'
    )
  plain = core.unfreeze(dict(collections))

  def fill(path: _nnx.Path, variable: Any) -> Any:
    value = value_at(plain, _nnx.collection_of(variable), path)
    return jax.tree.structure(variable).unflatten(jax.tree.leaves(value))

  return _nnx.imported().map_state(fill, like)


def override_params_axes_names(
  model_variables: Mapping[str, PyTree],
  params_axes_names_override: Sequence[tuple[str, Sequence[str]]] = (),
) -> core.FrozenDict:
  """Adds or replaces the axis names of the parameters that a regex matches.

  Args:
    model_variables: The result of `model.init`.
    params_axes_names_override: `(regex, names)` pairs. The first regex that
      matches a parameter's whole path gives its names.

  Returns:
    The variables, frozen, with the changed `params_axes`.

  Raises:
    ValueError: If the number of names is not the parameter's rank.
  """
  variables = core.unfreeze(dict(model_variables))
  axes = traverse_util.flatten_dict(variables.get('params_axes', {}))
  params = traverse_util.flatten_dict(variables['params'])
  for keys, param in params.items():
    path = '/'.join(map(str, keys))
    for pattern, names in params_axes_names_override:
      if not re.fullmatch(pattern, path):
        continue
      rank = _axes.rank_of(unbox(param))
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
        axes[(*keys[:-1], f'{keys[-1]}{_axes.SUFFIX}')] = metadata
      break
  variables['params'] = traverse_util.unflatten_dict(params)
  if axes:
    variables['params_axes'] = traverse_util.unflatten_dict(axes)
  return core.freeze(variables)
