"""Sharded training matches one device, for each model, mesh and partitioner."""

import contextlib
import functools
import itertools

from absl.testing import parameterized
from flax import linen as nn
from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import optax_catalogue
from tests import optax_sweep_test
from tests import support
from tests import versions
from trainstate import TrainState
from trainstate import checkpoints
from trainstate import memory
from trainstate import optimizers
from trainstate import partitioning
from trainstate import testing

P = jax.sharding.PartitionSpec
AUTO, EXPLICIT = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit
AXES = ('data', 'fsdp', 'tensor', 'expert')
TYPES = {
  'auto': (AUTO,) * 4,
  'explicit': (EXPLICIT,) * 4,
  'mixed': (EXPLICIT, AUTO, EXPLICIT, AUTO),
}
RULES = (
  ('batch', ('data', 'fsdp')),
  ('embed', 'fsdp'),
  ('mlp', 'tensor'),
  ('experts', 'expert'),
)
WEIGHTS = {
  'up': ((2, 8, 16), ('experts', 'embed', 'mlp')),
  'down': ((2, 16, 8), ('experts', 'mlp', 'embed')),
  'bias': ((16,), ('mlp',)),
}
X = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)
INIT = nn.initializers.normal(0.3)


def forward(x, up, down, bias):
  """Applies two experts, and states shardings where Explicit axes need them."""
  explicit = jax.sharding.get_abstract_mesh().explicit_axes
  out = dict(out_sharding=P()) if explicit else {}
  hidden = jnp.tanh(jnp.einsum('bd,edf->bef', x, up, **out) + bias)
  return jnp.einsum('bef,efd->bd', hidden, down, **out)


class LinenModel(nn.Module):
  @nn.compact
  def __call__(self, x):
    weights = {
      name: self.param(name, nn.with_logical_partitioning(INIT, axes), shape)
      for name, (shape, axes) in WEIGHTS.items()
    }
    return nn.BatchNorm(use_running_average=False)(forward(x, **weights))


class NnxModel(nnx.Module):
  def __init__(self, rngs):
    for name, (shape, axes) in WEIGHTS.items():
      setattr(
        self, name, nnx.Param(INIT(rngs(), shape), **versions.nnx_axes(axes))
      )
    self.norm = nnx.BatchNorm(8, rngs=rngs)
    self.dropout = nnx.Dropout(0.25, rngs=rngs)
    self.activation = lambda x: x * 2  # A new function for each model.

  def __call__(self, x):
    y = forward(x, self.up[...], self.down[...], self.bias[...])
    return self.activation(self.dropout(self.norm(y)))


def make_state(framework, rules=()):
  mesh = jax.sharding.get_abstract_mesh()
  if framework == 'linen':
    model = LinenModel().init(jax.random.key(0), X)
  else:
    # Flax itself shards only on a mesh whose axes have one type.
    eager = bool(rules) and len(set(mesh.axis_types)) == 1
    with nnx.use_eager_sharding(eager), nnx.logical_axis_rules(rules):
      model = NnxModel(nnx.Rngs(0))
  with nn.logical_axis_rules(rules):
    return TrainState.create(optimizers.adamw(0.01, eps=1e-3), model)


def train_step(framework, state, x):
  if framework == 'nnx':
    model = state.to_module()
    grads = nnx.grad(lambda model: jnp.mean((model(x) - X) ** 2))(model)
    return state.apply_gradient(grads, flax_mutables=model)

  def loss(params):
    variables = state.variables(params)
    y, mutables = LinenModel().apply(variables, x, mutable='batch_stats')
    return jnp.mean((y - X) ** 2), mutables

  grads, mutables = jax.grad(loss, has_aux=True)(state.params)
  return state.apply_gradient(grads, flax_mutables=mutables)


@functools.cache
def on_one_device(framework):
  step = jax.jit(functools.partial(train_step, framework))
  return step(step(make_state(framework), X), X)


@contextlib.contextmanager
def compilations():
  """Yields a list that collects an event for each trace or compilation."""
  events = []

  def listen(event, *_, **__):
    if event.endswith(('backend_compile_duration', 'jaxpr_trace_duration')):
      events.append(event)

  jax.monitoring.register_event_duration_secs_listener(listen)
  try:
    yield events
  finally:
    jax.monitoring.unregister_event_duration_listener(listen)


CASES = list(
  itertools.product(
    ('linen', 'nnx'),
    TYPES,
    ('no_partitioner', 'partitioner', 'zero', 'offload', 'zero_offload'),
    ((2, 2, 2, 1), (1, 2, 2, 2)),
  )
)
QUICK = [
  ('nnx', 'explicit', 'no_partitioner', (1, 2, 2, 2)),
  ('linen', 'mixed', 'zero_offload', (2, 2, 2, 1)),
]


class Checks(support.TestCase):
  def assertSameShardings(self, a, b):
    for (path, x), y in zip(
      jax.tree.leaves_with_path(a), jax.tree.leaves(b), strict=True
    ):
      self.assertTrue(
        x.sharding.is_equivalent_to(y.sharding, x.ndim),
        f'{jax.tree_util.keystr(path)}: {x.sharding} against {y.sharding}',
      )

  def set_up(self, framework, mesh, how):
    """Returns `make_state`, the partitioner, the compiled step and a batch."""
    fn = functools.partial(train_step, framework)
    if how == 'no_partitioner':
      self.enter_context(jax.set_mesh(mesh))
      make = functools.partial(make_state, framework, RULES)
      x = jax.device_put(X, P(('data', 'fsdp')))
      return make, None, jax.jit(fn, donate_argnums=0), x
    if 'offload' in how:
      versions.needs_jax((0, 10), 'cannot offload on several CPU devices')
    partitioner = partitioning.PjitPartitioner(
      mesh=mesh,
      explicit=True,
      logical_axis_rules=RULES,
      strict_axes=True,
      shard_optimizer_state='zero' in how,
      offload_optimizer_state='offload' in how,
    )
    make = functools.partial(make_state, framework)
    axes = partitioner.get_mesh_axes(partitioner.abstract_init(make))
    specs = (axes, partitioner.data_partition_spec)
    step = partitioner.partition(fn, specs, axes, donate_argnums=0)
    return make, partitioner, step, partitioner.make_global_batch(X)

  def check(self, framework, types, how, shape):
    """Trains, saves and resumes, and compares with a run on one device."""
    expected = on_one_device(framework)
    self.enter_context(self.assertNoWarnings())
    mesh = jax.make_mesh(shape, AXES, TYPES[types])
    make, partitioner, step, x = self.set_up(framework, mesh, how)

    def start():
      return checkpoints.restore_or_init(
        self.tmp, make, partitioner=partitioner
      ).state

    fresh = start()
    up, slot = fresh.params['up'], fresh.param_states[0].mu['up']
    self.assertEqual(up.sharding.mesh, mesh)
    self.assertEqual(up.sharding.shard_shape(up.shape), (2 // shape[3], 4, 8))
    self.assertEqual(slot.sharding.memory_kind == 'pinned_host', 'offl' in how)
    self.assertEqual(
      support.device_bytes(up) // support.device_bytes(slot),
      shape[0] if 'zero' in how else 1,
    )
    self.assertEqual(
      memory.per_device(fresh)['slots'],
      support.device_bytes(fresh.param_states),
    )
    self.assertEqual(x.sharding.shard_shape(X.shape)[0], 4 // shape[0])

    stepped = step(start(), x)
    with checkpoints.CheckpointManager(self.tmp) as manager:
      manager.save(1, stepped)
    resumed = start()
    self.assertSameShardings(resumed, fresh)
    self.assertSameShardings(stepped, fresh)
    with compilations() as events:
      results = step(stepped, x), step(resumed, x)
    self.assertEmpty(events)
    testing.assert_states_equal(*results)
    testing.assert_states_equal(results[0], expected, rtol=1e-3, atol=1e-5)


class SampleTest(Checks):
  @parameterized.parameters(*QUICK)
  def test_sharded_run_matches_one_device_and_resumes(self, *case):
    self.check(*case)


@pytest.mark.slow
class SweepTest(Checks):
  @parameterized.parameters(
    case
    for case in CASES
    if case not in QUICK
    and ('zero' in case[2]) == (case[3][0] > 1)
    and (case[2] not in ('zero', 'offload') or case[:2] == ('nnx', 'explicit'))
  )
  def test_sharded_run_matches_one_device_and_resumes(self, *case):
    self.check(*case)


@pytest.mark.slow
class OptaxSweepTest(support.TestCase):
  @parameterized.parameters(*optax_catalogue.OPTIMIZERS)
  def test_steps_on_an_explicit_mesh_match_single_device(self, name):
    optimizer = optimizers.OptaxWrapper(optax_catalogue.OPTIMIZERS[name]())
    partitioner = partitioning.PjitPartitioner(
      4, explicit=True, shard_optimizer_state=True
    )
    specs = optax_sweep_test.SPECS
    sharded = partitioner.init(lambda: support.make_state(optimizer, specs))
    single = support.make_state(optimizer, specs)
    axes, step = (
      partitioner.get_mesh_axes(sharded),
      optax_sweep_test.make_step(name),
    )
    sharded_step = partitioner.partition(step, (axes,), axes)
    for _ in range(2):
      sharded, single = sharded_step(sharded), jax.jit(step)(single)
    testing.assert_states_equal(sharded, single, rtol=2e-3, atol=2e-4)
    self.assertEqual(
      jax.typeof(sharded.params['wide']).sharding.spec, P(None, 'model')
    )
