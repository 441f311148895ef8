"""What a state keeps of an NNX module, so that it can give the module back."""

from collections.abc import Mapping
from typing import Any

from flax import core
import jax

from trainstate._flax import _nnx
from trainstate._flax import _variables
from trainstate._tree import _equality
from trainstate._tree import _serialization
from trainstate._tree import _trees
from trainstate._tree._types import PyTree


class Graph(_equality.Frozen):
  """The structure of an NNX module, which a state holds as static data."""

  def __init__(self, module: Any):
    self._definition, flat = _nnx.imported().flatten(module)
    variables = list(flat)  # In the order in which `nnx.merge` takes a list.
    #: The collection of each variable, by its path.
    self.collections = {p: _nnx.collection_of(x) for p, x in variables}
    self._refs = {p for p, x in variables if _nnx.is_ref(_nnx.raw(x))}
    self._remember_settings()

  def build(self, collections: Mapping[str, PyTree]) -> Any:
    """Returns a new module whose variables hold the values in `collections`."""
    from flax import nnx  # A pickled state may be the first to need it.

    plain, values = core.unfreeze(dict(collections)), []
    for path, collection in self.collections.items():
      value = _variables.value_at(plain, collection, path)
      needs_ref = path in self._refs and isinstance(value, jax.Array)
      values.append(jax.new_ref(value) if needs_ref else value)
    return nnx.merge(self._definition, values)

  def check_ties(self, collections: Mapping[str, PyTree]) -> None:
    """Raises if the parameters hold a second value for a tied variable."""
    params = collections['params']
    if len(jax.tree.leaves(params)) <= [*self.collections.values()].count(
      'params'
    ):
      return
    try:
      nodes = _serialization.FlatTree(self.build(collections)).nodes
    except ValueError:  # They are the parameters of another model.
      return
    given = _trees.flatten(params)
    values: dict[int, dict[str, Any]] = {}
    for keys, node in nodes.items():
      if (names := tuple(map(str, keys))) in given:
        values.setdefault(id(node), {})['/'.join(names)] = given[names]
    for by_path in values.values():
      _serialization.tied_value(by_path)

  def differs(self, module: Any) -> bool:
    """Returns whether `module` has other variables than the recorded one."""
    return {
      path for path, _ in _nnx.variables(module)
    } != self.collections.keys()

  def without_new_intermediates(self, variables: Any) -> Any:
    """Returns a module or `nnx.State` without the variables `sow` added."""
    nnx = _nnx.imported()

    def is_new(path: _nnx.Path, x: Any) -> bool:
      return isinstance(x, nnx.Intermediate) and path not in self.collections

    if not any(is_new(*pair) for pair in _nnx.variables(variables)):
      return variables
    if _nnx.is_state(variables):
      return nnx.filter_state(variables, nnx.Not(is_new))
    variables = nnx.clone(variables)
    nnx.pop(variables, is_new)
    return variables

  def _identity(self) -> Any:
    return self._definition

  def __repr__(self) -> str:
    return f'<module of {len(self.collections)} variables>'
