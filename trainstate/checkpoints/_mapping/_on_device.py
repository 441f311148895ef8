"""Computes feeds from arrays on the devices, instead of reading them."""

from collections.abc import Callable, Hashable, Mapping
import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainstate._tree import _shardings
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._mapping import _axes
from trainstate.checkpoints._mapping import _feeds
from trainstate.checkpoints._mapping import _rearranged
from trainstate.checkpoints._mapping import _scales
from trainstate.checkpoints._mapping import _traced

Arrays = Mapping[str, jax.Array]
# The mesh axes of each dimension of an array.
_Entries = list[tuple[str, ...]]
_Move = Callable[[list[jax.Array]], jax.Array]


@dataclasses.dataclass(frozen=True)
class Program:
  """The static argument of `run`. Equal programs share a compilation.

  Attributes:
    feeds: The results, by name.
    shardings: The sharding that a result should have, if that is known.
    key: Everything but the input arrays on which those two depend.
  """

  feeds: Mapping[str, _feeds.Feed] = dataclasses.field(compare=False)
  shardings: Mapping[str, Any] = dataclasses.field(compare=False)
  key: Hashable


@functools.partial(jax.jit, static_argnums=0)
def run(program: Program, arrays: Arrays) -> dict[str, jax.Array]:
  """Computes the feeds from `arrays`, which holds each stored leaf's data."""

  def compute(arrays: Arrays) -> dict[str, jax.Array]:
    computation = _Computation(arrays)
    return {name: computation.of(x) for name, x in program.feeds.items()}

  meshes = [jax.typeof(x).sharding.mesh for x in arrays.values()]
  mesh = max([jax.sharding.get_abstract_mesh(), *meshes][::-1], key=_size)
  if mesh.empty:
    return compute(arrays)
  wanted = {
    name: sharding.spec
    for name, sharding in program.shardings.items()
    if sharding is not None and sharding.mesh.abstract_mesh == mesh
  }

  def explicit(name: str) -> jax.NamedSharding:
    """Returns a result's sharding along the mesh's Explicit axes."""
    spec = wanted.get(name)
    if spec is None:
      entries = _inherited(program.feeds[name], arrays, mesh.shape)
      spec = jax.P(*[x or None for x in entries])
    return _shardings.along(mesh.explicit_axes, mesh, spec)

  with jax.sharding.use_abstract_mesh(mesh):
    if mesh.explicit_axes:
      # Explicit axes refuse to slice, merge or split a sharded dimension.
      out = {name: explicit(name) for name in program.feeds}
      axes = mesh.explicit_axes
      compute = jax.sharding.auto_axes(compute, axes=axes, out_sharding=out)
    results = compute(arrays)
    for name, spec in wanted.items():
      # A tracer's type looks replicated along Auto axes, whatever it really is.
      is_real = isinstance(program.shardings[name].mesh, jax.sharding.Mesh)
      if mesh.auto_axes and is_real:
        results[name] = _shardings.constrain_auto(results[name], mesh, spec)
    return results


def _size(mesh: jax.sharding.AbstractMesh) -> int:
  return 0 if mesh.empty else mesh.size


class _Computation:
  """Turns feeds into JAX operations, and traces shared inputs only once."""

  def __init__(self, arrays: Arrays):
    self._arrays = arrays
    self._done: dict[Hashable, tuple[jax.Array, object]] = {}

  def of(self, feed: _feeds.Feed) -> jax.Array:
    """Returns the JAX array that holds the values of `feed`."""
    dtype = feed.leaf.data_dtype
    match feed:
      case _feeds.Cast():
        return self._once(_cast, self.of(feed.inner), dtype)
      case _feeds.Mapped():
        x, path = self.of(feed.inner), feed.paths[0]
        return self._once(_mapped, x, feed.function, dtype, path)
      case _feeds.Part():
        ends = feed.start, feed.start + feed.leaf.shape[feed.axis]
        return self._once(_sliced, self.of(feed.inner), *ends, feed.axis)
      case _feeds.Joined():
        join = functools.partial(jnp.concatenate, axis=feed.axis)
        return _moved(join, [self.of(x) for x in feed.parts])
      case _scales.Scaled():
        codes, scales = self.of(feed.codes), self.of(feed.scales)
        return self._once(_scaled, codes, scales, feed.grid, feed.block, dtype)
      case _rearranged.Rearranged():
        parts = [self.of(x) for x in feed.grid.values()]
        return _moved(functools.partial(_rearrange, feed), parts)
    if type(feed) is not _feeds.Feed:
      raise _errors.CheckpointError(
        f'`{feed.paths[0]}` goes to or from an int8 slot, which cannot be done '
        'on the devices. Use `restore`.'
      )
    # This also drops a weak type, which a file would not record.
    return self._once(_cast, self._arrays[feed.paths[0]], dtype)

  def _once(self, function: Callable[..., jax.Array], *args: Any) -> jax.Array:
    """Returns `function(*args)`, cached by the identity of array arguments."""
    plain = (int, str, tuple, np.dtype)
    key = function, *[x if isinstance(x, plain) else id(x) for x in args]
    if key not in self._done:
      # Keep `args` alive, so that their ids are not reused.
      self._done[key] = function(*args), args
    return self._done[key][0]


def _moved(move: _Move, parts: list[jax.Array]) -> jax.Array:
  """Returns `move(parts)` bit for bit, where `move` only moves elements.

  To slice or join along a sharded axis, XLA may add up the shards' parts,
  padded with zeros. Among floats, that would turn -0.0 into 0.0, so they are
  moved as unsigned integers.
  """
  dtype = parts[0].dtype
  if not jnp.issubdtype(dtype, jnp.floating) or jnp.finfo(dtype).bits < 8:
    return move(parts)

  @jax.custom_jvp
  def as_bits(parts: list[jax.Array]) -> jax.Array:
    bits = [x.view(f'u{dtype.itemsize}') for x in parts]
    return move(bits).view(dtype)

  # The derivative of a bitcast is zero, which would lose every gradient.
  as_bits.defjvps(lambda tangents, *_: move(tangents))
  return as_bits(parts)


def _sliced(x: jax.Array, start: int, stop: int, axis: int) -> jax.Array:
  return _moved(
    lambda parts: jax.lax.slice_in_dim(parts[0], start, stop, axis=axis), [x]
  )


def _rearrange(
  feed: _rearranged.Rearranged, parts: list[jax.Array]
) -> jax.Array:
  """Applies a feed's einops pattern with reshapes and concatenations."""
  names, order = _axes.names(feed.source_axes), _axes.names(feed.result_axes)
  separate = tuple(feed.sizes[name] for name in names)
  index = tuple(feed.fixed.get(name, slice(None)) for name in names)
  moved = [names.index(n) for n in (*order, *feed.fixed) if n in names]
  shape = [1 if n in feed.gathered else feed.sizes[n] for n in order]
  pieces = [
    x.reshape(separate)[index].transpose(moved).reshape(shape) for x in parts
  ]
  for name in reversed(feed.gathered):
    count, axis = feed.sizes[name], order.index(name)
    starts = range(0, len(pieces), count)
    pieces = [jnp.concatenate(pieces[n : n + count], axis) for n in starts]
  return pieces[0].reshape(feed.leaf.data_shape)


def _cast(x: jax.Array, dtype: np.dtype) -> jax.Array:
  return jax.lax.convert_element_type(x, dtype)


def _mapped(
  x: jax.Array, function: _feeds.Elementwise, dtype: np.dtype, path: str
) -> jax.Array:
  """Applies a rule's elementwise function to a JAX array."""
  with _errors.translated('trace', f'the function of the rule for `{path}`'):
    result = _traced.apply(function, x, dtype)
    if result.shape != x.shape:
      raise ValueError('it is not elementwise.')
  return result


def _scaled(
  codes: jax.Array,
  scales: jax.Array,
  grid: _axes.Shape,
  block: _axes.Shape,
  dtype: np.dtype,
) -> jax.Array:
  """Dequantises `codes` by multiplying each block with its scale."""
  scales = scales.astype(dtype).reshape(grid)
  for axis, length in enumerate(codes.shape):
    if 1 < grid[axis] < length:
      scales = jnp.repeat(scales, block[axis], axis)
      scales = jax.lax.slice_in_dim(scales, 0, length, axis=axis)
  return _traced.rounded(codes.astype(dtype) * scales)


def _inherited(
  feed: _feeds.Feed, arrays: Arrays, mesh: Mapping[str, int]
) -> _Entries:
  """Chooses mesh axes for each dimension of a result from its source's.

  Following the source's sharding moves the least data between devices.
  """
  shape = feed.leaf.data_shape
  match feed:
    case _feeds.Cast() | _feeds.Mapped() | _feeds.Part():
      entries = _inherited(feed.inner, arrays, mesh)
    case _feeds.Joined():
      entries = _inherited(feed.parts[0], arrays, mesh)
    case _rearranged.Rearranged():
      inner = _inherited(next(iter(feed.grid.values())), arrays, mesh)
      on: dict[str, tuple[str, ...]] = dict.fromkeys(feed.sizes, ())
      for group, axes in zip(feed.source_axes, inner):
        for axis in axes:
          # A mesh axis goes to the outermost named axis that it divides.
          for name in group:
            if _divides((*on[name], axis), feed.sizes[name], mesh):
              on[name] += (axis,)
              break
      entries = [sum(map(on.__getitem__, x), ()) for x in feed.result_axes]
    case _:
      spec = jax.typeof(arrays[feed.paths[0]]).sharding.spec
      entries = _shardings.entries(spec, len(shape))
  return [x if _divides(x, n, mesh) else () for x, n in zip(entries, shape)]


def _divides(axes: tuple[str, ...], size: int, mesh: Mapping[str, int]) -> bool:
  return size % math.prod(mesh[axis] for axis in axes) == 0
