"""Helpers for what differs among the supported releases of JAX and Flax."""

import unittest

from flax import nnx
import jax

# The name of the metadata that holds the axis names of an NNX variable.
[NNX_AXES] = {'out_sharding', 'sharding_names'}.intersection(
  nnx.with_partitioning(lambda: 0, ('x',))().metadata
)


def nnx_axes(names):
  """Returns the metadata that gives an NNX variable these axis names."""
  if not isinstance(names, tuple):
    needs_out_sharding()
  return {NNX_AXES: names}


def needs_out_sharding():
  if NNX_AXES != 'out_sharding':
    raise unittest.SkipTest('This Flax has no `out_sharding` for variables.')


def needs_jax(version, reason):
  if jax.__version_info__ < version:
    raise unittest.SkipTest(f'JAX {jax.__version__} {reason}.')


def explicit_mesh(shape, names):
  """Returns a mesh with Explicit axes, which are not JAX 0.8's default."""
  types = (jax.sharding.AxisType.Explicit,) * len(names)
  return jax.make_mesh(shape, names, types)
