"""Assertions on states, and TPU devices for tests that have no TPU."""

from collections.abc import Iterator, Sequence
import contextlib
import dataclasses
import itertools
import re
import tempfile
from typing import Any
from unittest import mock

import jax
from jax._src import xla_bridge  # `Mesh.local_mesh` asks this for the process.
import numpy as np

from trainstate import checkpoints
from trainstate._tree import _serialization
from trainstate._tree import _trees
from trainstate._tree._types import PyTree

__all__ = [
  'FakeDevice',
  'assert_round_trips',
  'assert_states_equal',
  'fake_tpu_devices',
  'use_devices',
]

# Maps each generation to its `device_kind` and its number of devices per chip.
_GENERATIONS = {
  'v2': ('TPU v2', 2),
  'v3': ('TPU v3', 2),
  'v4': ('TPU v4', 1),
  'v5e': ('TPU v5 lite', 1),
  'v5p': ('TPU v5', 1),
  'v6e': ('TPU v6 lite', 1),
}


def assert_states_equal(
  actual: PyTree, expected: PyTree, *, rtol: float = 0, atol: float = 0
) -> None:
  """Asserts that two states, or other trees, have the same leaves.

  Shapes and dtypes have to be the same, and NaN equals NaN. Container types and
  shardings are ignored, so a state can be compared with its state dict.

  Args:
    actual: One tree.
    expected: The other.
    rtol: The relative tolerance for floats.
    atol: The absolute tolerance for floats.

  Raises:
    AssertionError: With a line for each path that differs.

  Examples:
    >>> import numpy as np
    >>> from trainstate import testing
    >>> testing.assert_states_equal([np.ones(2)], [np.full(2, 1.01)], atol=0.1)
  """
  have, want = _values(actual), _values(expected)
  lines = []
  for path in have | want:
    if path not in have or path not in want:
      lines.append(
        f'{path}: only in {"actual" if path in have else "expected"}'
      )
    elif how := _difference(have[path], want[path], rtol, atol):
      lines.append(f'{path}: {how}')
  if lines:
    raise AssertionError('\n  '.join(['The states differ:', *lines]))


def _values(tree: Any) -> dict[str, Any]:
  """Returns a tree's leaves by checkpoint path, without empty containers."""
  entries = _serialization.FlatTree(tree).entries
  return {path: x.value for path, x in entries.items() if not x.is_empty}


def _difference(a: Any, b: Any, rtol: float, atol: float) -> str | None:
  """Describes how two leaves differ, or returns `None` if they match."""
  if not (_trees.is_array(a) or _trees.is_array(b)):
    if type(a) is type(b) is float:
      return _difference(np.float64(a), np.float64(b), rtol, atol)
    same = type(a) is type(b) and (a == b or repr(a) == repr(b))
    return None if same else f'{a!r} against {b!r}'
  kinds = [
    f'{x.dtype}{list(x.shape)}' if _trees.is_array(x) else repr(x)
    for x in (a, b)
  ]
  if kinds[0] != kinds[1]:
    return ' against '.join(kinds)
  if any(isinstance(x, jax.ShapeDtypeStruct) for x in (a, b)):
    return None if type(a) is type(b) else 'only one of them is abstract'
  x, y = (
    np.asarray(jax.random.key_data(v) if _trees.is_key(v) else v)
    for v in (a, b)
  )
  wide = np.complex128 if x.dtype.kind == 'c' else np.float64
  if jax.dtypes.issubdtype(x.dtype, np.inexact):
    close = np.isclose(
      x.astype(wide), y.astype(wide), rtol, atol, equal_nan=True
    )
  else:
    close = np.asarray(x == y)
  if close.all():
    return None
  gap = np.abs(x[~close].astype(wide) - y[~close].astype(wide)).max()
  return f'{(~close).sum()} of {x.size} values differ, by up to {gap:.3g}'


def assert_round_trips(tree: PyTree) -> None:
  """Asserts that a checkpoint gives back the values, types and shardings.

  Args:
    tree: A state or any other tree. It is saved to a temporary folder.

  Raises:
    AssertionError: If what is restored differs.
  """

  def abstract(x: Any) -> Any:
    if not isinstance(x, jax.Array):
      return np.zeros_like(x) if type(x) is np.ndarray else x
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)

  # Only stored leaves are made abstract, as a restore takes the others from the
  # target.
  flat = _serialization.FlatTree(tree)
  target = flat.rebuild({p: abstract(x.value) for p, x in flat.entries.items()})
  with tempfile.TemporaryDirectory() as folder:
    checkpoints.save(folder, tree)
    restored = checkpoints.restore(folder, target).state
  assert_states_equal(restored, tree)
  before, after = jax.tree.structure(tree), jax.tree.structure(restored)
  if before != after:
    raise AssertionError(f'The structure {before} came back as {after}.')
  for (path, old), new in zip(
    _values(tree).items(), _values(restored).values()
  ):
    if isinstance(old, jax.Array) and old.sharding != new.sharding:
      raise AssertionError(
        f'{path}: {old.sharding} came back as {new.sharding}'
      )


@dataclasses.dataclass(frozen=True)
class FakeDevice:
  """A stand-in for a TPU device, with the attributes of a `jax.Device`.

  It has a place in the hardware, and can run nothing.

  Attributes:
    id: Its number in the job.
    process_index: The host that it belongs to.
    coords: Its chip's position in the slice.
    core_on_chip: Its number on that chip.
    slice_index: Its slice.
    device_kind: The name of its generation.
    platform: Always `tpu`.
    client: Always `None`.
  """

  id: int
  process_index: int
  coords: tuple[int, ...]
  core_on_chip: int = 0
  slice_index: int = 0
  device_kind: str = 'TPU v4'
  platform: str = 'tpu'
  client: object = None


def fake_tpu_devices(topology: str, *, num_slices: int = 1) -> list[FakeDevice]:
  """Makes stand-ins for the devices of a TPU, with 2x2 chips on each host.

  Args:
    topology: A generation and the sides of a slice, such as `v5e:4x4`.
    num_slices: The number of such slices.

  Returns:
    The devices, for `use_devices`.

  Raises:
    ValueError: If the topology is not of that form.

  Examples:
    >>> from trainstate import partitioning, testing
    >>> with testing.use_devices(testing.fake_tpu_devices('v5e:4x4')):
    ...   dict(partitioning.default_mesh(4).shape)
    {'data': 4, 'model': 4}
  """
  match = re.fullmatch(r'(\w+):([1-9]\d*(?:x[1-9]\d*){1,2})', topology)
  if not match or match[1] not in _GENERATIONS:
    raise ValueError(
      f'{topology!r} is not a topology such as v5e:4x4 or v4:2x2x4. The '
      f'generations are {", ".join(_GENERATIONS)}.'
    )
  kind, cores = _GENERATIONS[match[1]]
  width, height, depth = [*map(int, match[2].split('x')), 1][:3]
  sides = (num_slices, depth, height, width, cores)
  hosts: dict[tuple[int, ...], int] = {}
  devices: list[FakeDevice] = []
  for part, z, y, x, core in itertools.product(*map(range, sides)):
    host = hosts.setdefault((part, z, y // 2, x // 2), len(hosts))
    devices.append(FakeDevice(len(devices), host, (x, y, z), core, part, kind))
  return devices


@contextlib.contextmanager
def use_devices(
  devices: Sequence[FakeDevice], process_index: int = 0
) -> Iterator[None]:
  """Makes meshes and data layouts see these devices, as one host does.

  Args:
    devices: A result of `fake_tpu_devices`.
    process_index: The host that this process pretends to be.

  Yields:
    Nothing. Within the block, `jax.devices()` and the like are replaced.
  """
  local = [d for d in devices if d.process_index == process_index]
  answers = {
    'devices': list(devices),
    'device_count': len(devices),
    'local_devices': local,
    'local_device_count': len(local),
    'process_index': process_index,
    'process_count': len({d.process_index for d in devices}),
  }
  with contextlib.ExitStack() as stack:
    for name, answer in answers.items():
      stack.enter_context(mock.patch.object(jax, name, return_value=answer))
    stack.enter_context(
      mock.patch.object(xla_bridge, 'process_index', return_value=process_index)
    )
    yield
