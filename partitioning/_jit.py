"""`jax.jit` with specs that are matched to the arguments by path."""

from collections.abc import Callable, Iterator, Sequence
import contextlib
import functools
from typing import Any, TypeAlias
import warnings

from flax import linen as nn
import jax

from trainstate._tree import _shardings
from trainstate._tree import _trees
from trainstate._tree._types import PyTree
from trainstate.partitioning import _rules

#: A function that has been partitioned.
PartitionedCallable: TypeAlias = Callable[..., Any]

HOST_MEMORY = 'pinned_host'


def global_mesh_defined() -> bool:
  """Returns whether there is a current mesh, as in a partitioned function."""
  return not jax.sharding.get_abstract_mesh().empty


def with_sharding_constraint(x: PyTree, axis_resources: PyTree) -> PyTree:
  """Shards a value inside a partitioned function.

  Along Explicit axes it reshards, where JAX's function would only assert.

  Args:
    x: An array, or a tree of them.
    axis_resources: A `PartitionSpec` of mesh axes or a sharding, or a tree of
      them that is a prefix of `x`.

  Returns:
    `x` with that sharding; unchanged if that is `None` or no mesh is set.
  """
  mesh = jax.sharding.get_abstract_mesh()
  if axis_resources is None or mesh.empty:
    return x
  if not mesh.explicit_axes:
    return jax.lax.with_sharding_constraint(x, axis_resources)

  def constrain(sharding: Any, part: PyTree) -> PyTree:
    spec = getattr(sharding, 'spec', sharding)
    return jax.tree.map(lambda y: _shardings.constrain(y, mesh, spec), part)

  return jax.tree.map(constrain, axis_resources, x)


@contextlib.contextmanager
def tracing() -> Iterator[None]:
  """Marks a block in which a partitioner traces the user's function.

  States that are created in the block leave their sharding to the partitioner.
  An error about axis types gets a note that suggests `explicit=True`.
  """
  all_auto = jax.sharding.get_abstract_mesh().are_all_axes_auto
  try:
    with _shardings.partitioner_in_charge():
      yield
  except Exception as error:
    if all_auto and any(x in str(error) for x in ('AxisType.Auto', 'Explicit')):
      error.add_note(
        'A partitioner makes all the axes of its mesh Auto. For code that is '
        'written for Explicit axes, use PjitPartitioner(mesh=..., '
        'explicit=True).'
      )
    raise


def has_logical_axes(x: Any) -> bool:
  """Returns whether `x` is a training state, with `as_logical_axes`."""
  return hasattr(type(x), 'as_logical_axes')


def is_slot(names: _trees.Names) -> bool:
  """Returns whether a path within a state leads to an optimizer slot."""
  return names[:1] == ('param_states',) or names[1:3] == (
    'state',
    'param_states',
  )


def shardings(
  specs: PyTree, tree: PyTree, mesh: _shardings.AnyMesh, offload: bool
) -> PyTree:
  """Returns `tree` with a sharding for each leaf, or `None` if jit chooses.

  Args:
    specs: A prefix of `tree`. It is matched by path, so container types and
      static fields are ignored. Within a state, `None` means replicated.
    tree: The arrays.
    mesh: The mesh that specs refer to.
    offload: Whether a state's slots are in host memory.
  """
  table = _trees.flatten_specs(specs)
  nodes = _trees.flatten(specs, is_leaf=has_logical_axes)
  states = {
    names: node for names, node in nodes.items() if has_logical_axes(node)
  }

  def sharding(names: _trees.Names, _: Any) -> Any:
    found = _trees.find_prefix(table, names)
    if found is None:
      raise ValueError(
        f'The axis resources have no entry for `{"/".join(names)}`. They need '
        'the structure of the arguments, or of the result; take those of a '
        'state from `get_mesh_axes` after its last change of structure.'
      )
    spec = table[found]
    state = _trees.find_prefix(states, names)
    if isinstance(spec, jax.sharding.Sharding) or spec is state is None:
      return spec
    on_host = offload and state is not None and is_slot(names[len(state) :])
    return jax.sharding.NamedSharding(
      mesh,
      jax.sharding.PartitionSpec() if spec is None else spec,
      memory_kind=HOST_MEMORY if on_host else None,
    )

  return _trees.map_with_names(sharding, tree)


def why_no_offload(mesh: jax.sharding.Mesh) -> str | None:
  """Returns why this JAX cannot offload on `mesh`, or `None` if it can."""
  # Older compilers fail on a function with results in both kinds of memory.
  is_old = jax.__version_info__ < (0, 10)
  if is_old and mesh.size > 1 and mesh.devices.flat[0].platform == 'cpu':
    return 'On several CPU devices, offloading needs JAX 0.10.'
  return None


def _to_device(x: Any) -> Any:
  """Moves a tracer from host to device memory; returns others unchanged."""
  traced = isinstance(x, jax.core.Tracer)
  if traced and jax.typeof(x).memory_space == jax.memory.Space.Host:
    return jax.device_put(x, jax.memory.Space.Device)
  return x


class PjittedFnWithContext:
  """A compiled function that runs under a mesh and its logical axis rules.

  `PjitPartitioner.partition` makes one. To wrap a function that is jitted
  already, call `PjittedFnWithContext(pjitted_fn, partition_mesh,
  logical_axis_rules=())`. The other form, with `mesh=`, jits `fn` itself.

  Args:
    fn: The function.
    in_specs: The mesh axes of its arguments that are not static.
    out_specs: Those of its result.
    mesh: The mesh.
    rules: The logical axis rules.
    offload: Whether slots are kept in pinned host memory between calls.
    static_argnums: As for `jax.jit`.
    donate_argnums: As for `jax.jit`.
    pjitted_fn: The jitted function, which may also come first.
    partition_mesh: Its mesh, which may also come second.
    logical_axis_rules: Its rules, which may also come third.

  Raises:
    TypeError: If there is no function or no mesh.
  """

  def __init__(
    self,
    fn: Callable[..., Any] | None = None,
    in_specs: PyTree = None,
    out_specs: PyTree = None,
    *,
    mesh: _shardings.AnyMesh | None = None,
    rules: _rules.LogicalAxisRules = (),
    offload: bool = False,
    static_argnums: int | Sequence[int] = (),
    donate_argnums: int | Sequence[int] = (),
    pjitted_fn: Callable[..., Any] | None = None,
    partition_mesh: _shardings.AnyMesh | None = None,
    logical_axis_rules: _rules.LogicalAxisRules = (),
  ):
    self._pjitted_fn: Any = None
    if mesh is None or fn is None:
      self._pjitted_fn = pjitted_fn or fn
      self._mesh: Any = in_specs if partition_mesh is None else partition_mesh
      self._logical_axis_rules: Any = out_specs or logical_axis_rules
      if self._pjitted_fn is None or not hasattr(self._mesh, 'axis_names'):
        raise TypeError(
          'PjittedFnWithContext needs a jitted function and a mesh: '
          'PjittedFnWithContext(jax.jit(fn), partitioner.mesh, rules).'
        )
      return

    @functools.wraps(fn)
    def traced(*args: Any) -> Any:
      if offload or mesh.explicit_axes:
        args = self._as_declared(args)
      with tracing(), nn.logical_axis_rules(rules):  # type: ignore[arg-type]
        return fn(*args)

    if isinstance(static_argnums, int):
      static_argnums = (static_argnums,)
    self._static_argnums = tuple(static_argnums)
    self._jit = functools.partial(
      jax.jit,
      traced,
      static_argnums=self._static_argnums,
      donate_argnums=donate_argnums,
    )
    self._in_specs = (in_specs,) if has_logical_axes(in_specs) else in_specs
    self._out_specs = out_specs
    self._mesh = mesh
    self._offload = offload
    self._by_structure: dict[Any, Any] = {}
    self._only: Any = None

  def __call__(self, *args: Any, **kwargs: Any) -> PyTree:
    """Runs the function, and compiles it first if need be.

    Args:
      *args: Its arguments.
      **kwargs: Further ones, for a function that was jitted already.

    Returns:
      Its result, sharded as `out_specs` says.
    """
    with _shardings.enter(self._mesh):
      if self._pjitted_fn is not None:
        return self._under_rules(self._pjitted_fn, args, kwargs)
      if self._only is None or kwargs:
        return self._jitted(args, kwargs)(*args)
      # Most functions are only ever called with one tree structure, and
      # computing the structure would cost as much as the call. So try the last
      # function first: jit rejects another structure before it donates
      # anything.
      only = self._only
      try:
        return only(*args)
      except ValueError:
        if self._jitted(args) is only:
          raise
      return self._jitted(args)(*args)

  def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
    """Lowers the function, as `jax.jit(fn).lower` does.

    Args:
      *args: Its arguments, which may be abstract.
      **kwargs: Further ones, for a function that was jitted already.

    Returns:
      The lowered function, which has `compile`.
    """
    with _shardings.enter(self._mesh):
      if self._pjitted_fn is not None:
        return self._under_rules(self._pjitted_fn.lower, args, kwargs)
      return self._jitted(args, kwargs).lower(*args)

  def _under_rules(self, call: Any, args: Any, kwargs: Any) -> Any:
    """Runs `call` inside the mesh's legacy context and the axis rules."""
    with contextlib.ExitStack() as stack:
      # JAX's deprecated `pjit`, which code for T5X uses, sees only a mesh that
      # is entered in the deprecated way. `jax.jit` can do without it.
      with (
        warnings.catch_warnings(action='ignore', category=DeprecationWarning),
        contextlib.suppress(RuntimeError, TypeError),
      ):
        stack.enter_context(self._mesh)
      with tracing(), nn.logical_axis_rules(self._logical_axis_rules):
        return call(*args, **kwargs)

  def _static(self, args: tuple[Any, ...]) -> set[int]:
    """Returns the non-negative indices of the static arguments."""
    return {i % len(args) for i in self._static_argnums}

  def _as_declared(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Moves traced arguments to the device, and reshards them to `in_specs`.

    On Explicit axes, `in_shardings` moves an argument such as a NumPy batch but
    leaves its type replicated, so the resharding has to be stated.
    """
    static = self._static(args)
    dynamic = tuple(x for i, x in enumerate(args) if i not in static)
    mesh = jax.sharding.get_abstract_mesh()

    def retyped(x: Any, sharding: Any) -> Any:
      x = _to_device(x) if self._offload else x
      if not (mesh.explicit_axes and hasattr(sharding, 'spec')):
        return x
      return _shardings.reshard_explicit(x, mesh, sharding.spec)

    ins = shardings(self._in_specs, dynamic, self._mesh, self._offload)
    moved = iter(jax.tree.map(retyped, dynamic, ins))
    return tuple(x if i in static else next(moved) for i, x in enumerate(args))

  def _jitted(self, args: tuple[Any, ...], keywords: Any = ()) -> Any:
    """Returns the jitted function for the tree structure of `args`, cached."""
    if keywords:
      raise TypeError(
        f'A partitioned function takes no keywords, and got {list(keywords)}. '
        'Pass them by position, in the order of `in_axis_resources`.'
      )
    static = self._static(args)
    dynamic = tuple(x for i, x in enumerate(args) if i not in static)
    key = jax.tree.structure(dynamic), tuple(args[i] for i in sorted(static))
    if key in self._by_structure:
      return self._by_structure[key]
    specs = self._in_specs
    if type(specs) in (tuple, list) and len(specs) != len(dynamic):
      raise ValueError(
        f'`in_axis_resources` has {len(specs)} entries for {len(dynamic)} '
        'arguments. Give one for each argument that is not static.'
      )
    ins = shardings(specs, dynamic, self._mesh, self._offload)
    # Both jits wrap the same function, so the second reuses this trace.
    result = self._jit(in_shardings=ins).eval_shape(*args)
    outs = shardings(self._out_specs, result, self._mesh, self._offload)
    jitted = self._jit(in_shardings=ins, out_shardings=outs)
    self._only = None if self._by_structure or static else jitted
    self._by_structure[key] = jitted
    return jitted
