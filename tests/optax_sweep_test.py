"""One property over every optax optimizer: sharding changes nothing."""

import inspect

from absl.testing import parameterized
from flax import linen as nn
import jax
import jax.numpy as jnp
import optax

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


def _matrices(params):
  return jax.tree.map(lambda x: x.ndim > 1, params)


def _optimizers():
  """Every factory that needs at most a rate, and the rest by hand."""
  found, adam, contrib = {}, optax.adam(0.01), optax.contrib
  for module in (optax, contrib):
    for name, factory in inspect.getmembers(module, callable):
      try:
        signature = inspect.signature(factory)
      except ValueError:
        continue
      required = {
        k for k, p in signature.parameters.items() if p.default is p.empty
      }
      if (
        'GradientTransformation' in str(signature.return_annotation)
        and 'learning_rate' in signature.parameters
        and required <= {'learning_rate'}
        and not name.startswith('scale_by')  # Each is part of an optimizer.
      ):
        found[name] = lambda f=factory: f(learning_rate=0.01)
  return found | {
    'noisy_sgd': lambda: optax.noisy_sgd(0.01, key=0),
    'polyak_sgd': optax.polyak_sgd,
    'lbfgs_line_search': lambda: optax.lbfgs(memory_size=3),
    'adafactor_factored': lambda: optax.adafactor(
      0.01, min_dim_size_to_factor=8, momentum=0.9
    ),
    'galore': lambda: contrib.galore(0.01, rank=4),
    'dog': contrib.dog,
    'dowg': contrib.dowg,
    'mechanize': lambda: contrib.mechanize(adam),
    'sam': lambda: contrib.sam(adam, optax.sgd(0.01)),
    'schedule_free': lambda: contrib.schedule_free(optax.sgd(0.01), 0.01),
    'reduce_on_plateau': lambda: optax.chain(adam, contrib.reduce_on_plateau()),
    'split_real_and_imaginary': lambda: contrib.split_real_and_imaginary(adam),
    'dpsgd': lambda: contrib.dpsgd(0.01, 1.0, 0.1, key=0),
    'masked': lambda: optax.masked(adam, _matrices),
    'mask_on_sizes': lambda: optax.masked(
      optax.adafactor(0.01, min_dim_size_to_factor=8),
      lambda params: jax.tree.map(lambda x: x.shape[0] == 8, params),
    ),
    'partition': lambda: optax.partition(
      {True: optax.sm3(0.01), False: adam}, _matrices
    ),
    'multi_steps': lambda: optax.MultiSteps(adam, 2),
    'inject_hyperparams': lambda: optax.inject_hyperparams(optax.adamw)(0.01),
    'nested_wrappers': lambda: optax.apply_if_finite(
      optax.named_chain(
        ('clip', optax.clip_by_global_norm(1.0)),
        (
          'inner',
          optax.MultiSteps(
            optax.masked(adam, _matrices), 2
          ).gradient_transformation(),
        ),
        ('every', optax.apply_every(1)),
        ('ema', optax.ema(0.9)),
      ),
      3,
    ),
    'conditionally_transform': lambda: optax.conditionally_transform(
      adam, lambda step: step > 0
    ),
  }


OPTIMIZERS = _optimizers()


def loss(params):
  return sum(jnp.mean(jnp.sin(x) + x * x) for x in jax.tree.leaves(params))


def make_step(name):
  def step(state):
    value, grads = jax.value_and_grad(loss)(state.params)
    extra = {} if name == 'sam' else dict(value=value)
    if name.startswith('lbfgs'):
      extra.update(grad=grads, value_fn=loss)
    if name == 'sophia':
      extra.update(obj_fn=loss)
    if name == 'dpsgd':  # It takes a gradient for each example.
      grads = jax.tree.map(lambda x: x[None], grads)
    return state.apply_gradient(grads, **extra)

  return step


class SweepTest(support.TestCase):
  def test_the_sweep_finds_the_optimizers(self):
    self.assertContainsSubset(
      ['adamw', 'sm3', 'novograd', 'muon', 'prodigy'], OPTIMIZERS
    )

  @parameterized.parameters(*OPTIMIZERS)
  def test_sharded_steps_match_single_device(self, name):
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

  def test_zero_1_splits_flattened_slots(self):
    optimizer = optimizers.OptaxWrapper(optax.flatten(optax.adam(0.01)))
    partitioner = support.partitioner(2, 4, shard_optimizer_state=True)
    state = partitioner.init(lambda: support.make_state(optimizer, SPECS))
    single = jax.device_put(state, jax.devices()[0])
    axes, step = partitioner.get_mesh_axes(state), make_step('flatten')
    state = partitioner.partition(step, (axes,), axes)(state)
    testing.assert_states_equal(state, step(single), rtol=2e-3, atol=2e-4)
    self.assertEqual(state.param_states[0].mu.sharding.spec, P('data'))
    testing.assert_round_trips(state)

  def test_factored_and_stacked_slots_follow_their_dimension(self):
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
