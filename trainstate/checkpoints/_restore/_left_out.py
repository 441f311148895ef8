"""Checks that a partial checkpoint is restored over the right parameters."""

from typing import Any

import jax
import numpy as np

from trainstate._tree import _serialization
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._core import _state_keys
from trainstate.checkpoints._formats.native import fingerprints
from trainstate.checkpoints._mapping import _mapper
from trainstate.checkpoints._mapping import _plan
from trainstate.checkpoints._mapping import _rules
from trainstate.checkpoints._storage import _hosts


def differing(
  source: _source.Source,
  plan: _plan.Plan,
  rules: _rules.Rules,
  flat: _serialization.FlatTree,
  group: _hosts.Group,
) -> list[str]:
  """Lists the leaves whose values differ from those that `select` left out.

  It compares the fingerprints that a partial save recorded with those of the
  target's leaves that this restore keeps.
  """
  if not source.left_out:
    return []
  known = dict(source.left_out)
  if rules.weight_map:
    mapper = _mapper.Mapper(rules.weight_map.rules, {}, {}, ())
    for stored, value in source.left_out.items():
      known.update(dict.fromkeys(mapper.results_of(stored), value))
  expected, arrays = {}, {}
  for path in plan.report.kept:
    # A rule may rename the leaf, and a model may have been saved by itself.
    names = [plan.absent.get(path, path), _state_keys.path_in_model(path)]
    names += [f'{name}/value' for name in names]
    name = next((x for x in names if x in known), None)
    if name is not None and fingerprints.is_supported(flat.entries[path].value):
      expected[path], arrays[path] = known[name], flat.entries[path].value
  return [
    path
    for path, found in fingerprints.start(arrays, group)().items()
    if found != expected[path] and _after_jit(arrays[path]) != expected[path]
  ]


def _after_jit(x: Any) -> str | None:
  """Fingerprints a 64-bit NumPy value as jit would see it, cast to 32 bits."""
  if isinstance(x, jax.Array):
    return None
  dtype = jax.dtypes.canonicalize_dtype(x.dtype.newbyteorder('='))
  return fingerprints.on_host(np.asarray(x, dtype))
