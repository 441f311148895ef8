"""Every optax optimizer gives the same steps sharded as on one device."""

import functools

from absl.testing import parameterized
from flax import linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

from tests import optax_catalogue
from tests import own_optimizers
from tests import support
import trainstate
from trainstate import optimizers
from trainstate import testing

P = jax.sharding.PartitionSpec
SPECS = {
  'wide': ((8, 24), ('embed', 'mlp')),
  'tall': ((16, 8), ('vocab', 'embed')),
  'square': ((8, 8), ('embed', 'heads')),
  'bias': ((24,), ('mlp',)),
}
OPTIMIZERS = optax_catalogue.OPTIMIZERS
SAMPLE = ['adafactor_factored', 'nested_wrappers']


def loss(params):
  floats = [x for x in jax.tree.leaves(params) if x.dtype == jnp.float32]
  return sum(jnp.mean(jnp.sin(x) + x * x) for x in floats)


def make_step(name):
  return functools.partial(optax_catalogue.step, name, loss=loss)


class SweepTest(support.TestCase):
  def test_the_sweep_finds_the_optimizers(self):
    self.assertContainsSubset(
      ['adamw', 'sm3', 'novograd', 'muon', 'prodigy'], OPTIMIZERS
    )

  @parameterized.parameters(*SAMPLE)
  def test_sharded_steps_match_single_device(self, name):
    self.check_sharded_steps(name)

  @parameterized.parameters(*sorted(OPTIMIZERS.keys() - SAMPLE))
  @pytest.mark.slow
  def test_sharded_steps_match_single_device_for_the_rest(self, name):
    self.check_sharded_steps(name)

  def check_sharded_steps(self, name):
    optimizer = optimizers.OptaxWrapper(OPTIMIZERS[name]())
    partitioner = support.partitioner(2, 4)
    sharded = partitioner.init(lambda: support.make_state(optimizer, SPECS))
    single = jax.device_put(sharded, jax.devices()[0])
    axes = partitioner.get_mesh_axes(sharded)
    step = make_step(name)
    sharded_step, single_step = (
      partitioner.partition(step, (axes,), axes),
      jax.jit(step),
    )
    for _ in range(3):
      sharded, single = sharded_step(sharded), single_step(single)
    testing.assert_states_equal(sharded, single, rtol=2e-3, atol=2e-4)
    for path, slot in jax.tree.leaves_with_path(sharded.param_states):
      if slot.size >= 64:
        self.assertFalse(slot.is_fully_replicated, jax.tree_util.keystr(path))
    testing.assert_round_trips(sharded)

  def test_lookahead_takes_the_gradient_of_its_fast_parameters(self):
    tx = optax.lookahead(OPTIMIZERS['adafactor_factored'](), 2, 0.5)
    plain = support.make_state(optimizers.sgd(0.1), SPECS)
    synced = optax.LookaheadParams.init_synced
    boxed = {
      name: nn.Partitioned(x, SPECS[name][1])
      for name, x in plain.params.items()
    }
    partitioner = support.partitioner(2, 4)
    state = partitioner.init(
      lambda: trainstate.TrainState.create(
        optimizers.OptaxWrapper(tx), {'params': synced(boxed)}
      )
    )
    axes = partitioner.get_mesh_axes(state)
    step = partitioner.partition(
      lambda s: s.apply_gradient(jax.grad(loss)(s.params.fast)), (axes,), axes
    )
    params = synced(dict(plain.params))
    slots = tx.init(params)
    for _ in range(3):
      state = step(state)
      updates, slots = tx.update(jax.grad(loss)(params.fast), slots, params)
      params = optax.apply_updates(params, updates)
    testing.assert_states_equal(state.params, params, rtol=2e-3, atol=2e-4)
    self.assertEqual(axes.params.slow['wide'], P(None, 'model'))
    self.assertEqual(
      axes.param_states.fast_state[0].v_col['square'], P('model')
    )
    testing.assert_round_trips(state)

  def test_lookahead_refuses_plain_parameters(self):
    tx = optax.lookahead(optax.sgd(0.1), 2, 0.5)
    with self.assertSays('optax.LookaheadParams'):
      support.make_state(optimizers.OptaxWrapper(tx), SPECS)

  def test_copy_of_a_zero_1_state_with_an_empty_slot_can_step(self):
    # GaLore has such slots for the parameters that it does not project.
    tx = own_optimizers.pulled_to(lambda _: jnp.zeros((0, 0)))
    optimizer = optimizers.OptaxWrapper(tx)
    partitioner = support.partitioner(2, 4, shard_optimizer_state=True)
    state = partitioner.init(lambda: support.make_state(optimizer, SPECS))
    axes = partitioner.get_mesh_axes(state)
    step = partitioner.partition(support.stepped, (axes,), axes)
    self.assertEqual(step(jax.tree.map(jnp.copy, state)).step, 1)

  def test_zero_1_shards_flattened_slots(self):
    optimizer = optimizers.OptaxWrapper(optax.flatten(optax.adam(0.01)))
    partitioner = support.partitioner(2, 4, shard_optimizer_state=True)
    state = partitioner.init(lambda: support.make_state(optimizer, SPECS))
    single = jax.device_put(state, jax.devices()[0])
    axes, step = partitioner.get_mesh_axes(state), make_step('flatten')
    state = partitioner.partition(step, (axes,), axes)(state)
    testing.assert_states_equal(state, step(single), rtol=2e-3, atol=2e-4)
    self.assertEqual(state.param_states[0].mu.sharding.spec, P('data'))
    testing.assert_round_trips(state)

  def test_factored_and_stacked_slots_get_their_dimensions_axes(self):
    def axes(name):
      state = support.make_state(
        optimizers.OptaxWrapper(OPTIMIZERS[name]()), SPECS
      )
      return support.flat(
        state.as_logical_axes().state_dict()['state']['param_states']
      )

    factored, sm3, lbfgs = (
      axes('adafactor_factored'),
      axes('sm3'),
      axes('lbfgs'),
    )
    for name, row, column in [
      ('wide', 'embed', 'mlp'),
      ('tall', 'embed', 'vocab'),
      ('square', 'embed', 'heads'),
    ]:
      self.assertEqual(factored[f'0/v_row/{name}'], P(row))
      self.assertEqual(factored[f'0/v_col/{name}'], P(column))
    self.assertEqual(
      [sm3[f'0/mu/square/{i}'] for i in (0, 1)], [P('embed'), P('heads')]
    )
    self.assertEqual(
      lbfgs['0/diff_params_memory/square'], P(None, 'embed', 'heads')
    )
