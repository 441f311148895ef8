"""Muon finds matrices by axis names, and gives optax's results on any mesh."""

import collections
import importlib
import inspect
import re

from absl.testing import parameterized
from flax import linen as nn
from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests import support
from tests import versions
from trainstate import TrainState
from trainstate import checkpoints
from trainstate import memory
from trainstate import optimizers
from trainstate import partitioning
from trainstate import testing
from trainstate.experiment import t5
from trainstate.optimizers import _matrices
from trainstate.optimizers import _matrix_exchange

Numbers = optax.contrib.MuonDimensionNumbers
OPTAX_ARGUMENTS = inspect.signature(optax.contrib.muon).parameters
# For each parameter: its shape, its names, and what optax has to be told.
MODEL = {
  'query': ((8, 3, 2, 6), ('embed', 'layers', 'heads', 'kv'), (0, (2, 3))),
  'out': ((3, 2, 6, 8), ('layers', 'heads', 'kv', 'embed'), ((1, 2), 3)),
  'experts': ((2, 5, 8, 4), ('expert', 'layers', 'embed', 'mlp'), (2, 3)),
  'first': ((8, 8), ('embed', 'mlp'), (0, 1)),
  'second': ((8, 8), ('embed', 'mlp'), (0, 1)),
  'tokens': ((4, 8), ('vocab', 'embed'), None),
  'norm': ((3, 8), ('layers', 'embed'), None),
}
SMALL = {name: MODEL[name] for name in ('query', 'first', 'norm')}
# For each layout: the mesh, and the rules that shard something.
LAYOUTS = {
  'replicated': ({'x': 8}, {}),
  'fsdp': ({'x': 8}, {'embed': 'x'}),
  'hybrid': ({'x': 2, 'y': 4}, {'embed': 'y'}),
  'tensor': ({'x': 4, 'y': 2}, {'embed': 'x', 'heads': 'y', 'mlp': 'y'}),
  'all_axes': (
    {'x': 2, 'y': 2, 'z': 2},
    {'embed': ('z', 'x'), 'kv': 'y', 'expert': 'y'},
  ),
}


def _random(model, seed):
  rng = np.random.default_rng(seed)
  return {
    name: rng.normal(size=shape).astype(np.float32)
    for name, (shape, *_) in model.items()
  }


def _state(optimizer, model=MODEL, **options):
  params = {
    name: nn.Partitioned(jnp.asarray(x), model[name][1])
    for name, x in _random(model, 0).items()
  }
  return TrainState.create(optimizer, {'params': params}, **options)


def _by_optax(params, numbers, all_grads, **options):
  """Returns the parameters after `optax.contrib.muon` steps on `all_grads`."""
  options = {'learning_rate': 0.02, **options}
  tx = optax.contrib.muon(muon_weight_dimension_numbers=numbers, **options)

  @jax.jit
  def step(params, slots, grads):
    updates, slots = tx.update(grads, slots, params)
    return optax.apply_updates(params, updates), slots

  slots = tx.init(params)
  for grads in all_grads:
    params, slots = step(params, slots, grads)
  return params


def _expected(model, **options):
  """Returns a model's parameters after two steps of optax's Muon."""
  numbers = {name: x[2] and Numbers(*x[2]) for name, x in model.items()}
  grads = [_random(model, seed) for seed in (1, 2)]
  return _by_optax(_random(model, 0), numbers, grads, **options)


def _step(state, grads):
  return state.apply_gradient(grads)


def _two_steps(state, model, step=None):
  step = step or jax.jit(_step)
  for seed in (1, 2):
    state = step(state, _random(model, seed))
  return state


def _assert_close(actual, expected, atol=2e-5):
  jax.tree.map(
    lambda a, b: np.testing.assert_allclose(a, b, atol=atol), actual, expected
  )


def _partitioner(layout, **options):
  sizes, given = LAYOUTS[layout]
  names = {name for _, axes, _ in MODEL.values() for name in axes}
  rules = [('batch', 'x'), *[(name, given.get(name)) for name in sorted(names)]]
  mesh = versions.explicit_mesh((*sizes.values(),), (*sizes,))
  return partitioning.PjitPartitioner(
    mesh=mesh, logical_axis_rules=rules, **options
  )


def _partitioned_step(partitioner, state):
  axes = partitioner.get_mesh_axes(state)
  return partitioner.partition(_step, (axes, axes.params), axes)


def _collectives(compiled):
  kinds = 'all-to-all|all-gather|all-reduce|collective-permute'
  return set(re.findall(rf' ({kinds})\(', compiled.as_text()))


def _with_muon(state):
  """Returns the paths of the parameters that Muon, and not AdamW, trains."""
  slots = state.state_dict()['state']['param_states']['inner_states']
  momentum = slots['muon']['inner_state']['0'].get('mu', {})
  return {
    jax.tree_util.keystr(path, simple=True, separator='/')
    for path, _ in jax.tree.leaves_with_path(momentum)
  }


class ArgumentsTest(support.TestCase):
  CASES = (
    {'learning_rate': optax.linear_schedule(0.1, 0.01, 2)},
    {'ns_coeffs': (3.0, -3.2, 1.2)},
    {'ns_coeffs': ((4.0, -6.9, 2.9), (2.8, -3.0, 1.2))},
    {'ns_coeffs': 'dion', 'preconditioning': 'spectral'},
    {'ns_steps': 2, 'beta': 0.5, 'eps': 0.1},
    {'weight_decay': 0.5, 'adam_weight_decay': 2.0},
    {
      'weight_decay': 0.5,
      'weight_decay_mask': lambda p: jax.tree.map(lambda x: x.ndim > 2, p),
    },
    {'mu_dtype': jnp.bfloat16},
    {'nesterov': False, 'adaptive': True},
    {'preconditioning': 'aol', 'consistent_rms': 0.2},
    {'preconditioning': 'schatten', 'adam_learning_rate': 0.3},
    {'adam_b1': 0.5, 'adam_b2': 0.6, 'adam_eps_root': 0.7},
  )

  def test_every_argument_of_optax_is_taken_and_tested(self):
    ours = inspect.signature(optimizers.muon).parameters
    tested = {name for case in self.CASES for name in case}
    self.assertContainsSubset(OPTAX_ARGUMENTS, ours)
    self.assertContainsSubset(
      OPTAX_ARGUMENTS, {*tested, 'muon_weight_dimension_numbers'}
    )
    for name in OPTAX_ARGUMENTS.keys() - {'learning_rate'}:
      self.assertEqual(ours[name].default, OPTAX_ARGUMENTS[name].default)

  @parameterized.parameters(*CASES)
  def test_steps_equal_those_of_optax(self, **options):
    if options.keys() - OPTAX_ARGUMENTS.keys():
      with self.assertSays('Upgrade optax'):
        optimizers.muon(0.02, **options)
      return
    optimizer = optimizers.muon(**{'learning_rate': 0.02, **options})
    state = _two_steps(_state(optimizer, SMALL), SMALL)
    _assert_close(state.params, _expected(SMALL, **options), atol=1e-4)

  @parameterized.parameters(False, True)
  def test_dimension_numbers_replace_the_names(self, as_function):
    numbers = {'query': Numbers((0, 1), -1), 'first': None, 'norm': Numbers()}
    optimizer = optimizers.muon(
      0.02,
      muon_weight_dimension_numbers=(lambda _: numbers)
      if as_function
      else numbers,
    )
    grads = [_random(SMALL, seed) for seed in (1, 2)]
    _assert_close(
      _two_steps(_state(optimizer, SMALL), SMALL).params,
      _by_optax(_random(SMALL, 0), numbers, grads),
    )

  def test_the_rate_may_come_with_each_step(self):
    step = jax.jit(lambda state, grads: state.apply_gradient(grads, 0.02))
    state = _two_steps(_state(optimizers.muon(), SMALL), SMALL, step)
    _assert_close(state.params, _expected(SMALL))

  def test_states_from_the_same_arguments_share_a_compilation(self):
    first, second = (_state(optimizers.muon(0.02), SMALL) for _ in range(2))
    self.assertEqual(jax.tree.structure(first), jax.tree.structure(second))

  def test_one_optimizer_serves_models_with_other_names(self):
    optimizer = optimizers.muon(0.02)
    states = [
      _state(optimizer, {'w': ((4, 4), names)})
      for names in [('embed', 'mlp'), ('vocab', 'embed')]
    ]
    self.assertEqual([*map(_with_muon, states)], [{'w'}, set()])
    self.assertNotEqual(*[state._optimizer.optimizer_def for state in states])


class FindingMatricesTest(support.TestCase):
  @parameterized.parameters(
    ((2, 3, 4), (None, None, None)),
    ((2, 3, 4), (None, 'embed', 'mlp')),
    ((2, 3, 4), ('embed', None, 'mlp')),
    ((2, 3, 4), ('heads', 'embed', 'kv')),
    ((2, 3, 4), ('fsdp', 'tensor', 'other')),
    ((2, 3, 4), ('embed', 'mlp')),
    ((2, 3, 4, 5), ('layers', 'embed', 'mlp', 'embed')),
    ((2, 3), ('embed',)),
  )
  def test_ambiguous_names_raise_and_suggest_working_entries(
    self, shape, names
  ):
    model = {'a.b': (shape, names)}
    with self.assertSays('`a.b`', str(shape)) as caught:
      _state(optimizers.muon(0.02), model)
    entries = re.findall(r'matrices=(\[.*?\])', str(caught.exception))
    found = [
      _with_muon(_state(optimizers.muon(0.02, matrices=eval(entry)), model))
      for entry in entries
    ]
    self.assertEqual(found, [{'a.b'}] * (len(entries) - 1) + [set()])

  def test_a_model_without_names_needs_entries_only_above_two_dimensions(self):
    params = {'bias': jnp.ones(2), 'w': jnp.ones((2, 2))}
    state = TrainState.create(optimizers.muon(0.02), {'params': params})
    self.assertEqual(_with_muon(state), {'w'})
    params['stack'] = jnp.ones((2, 2, 2))
    with self.assertSays('`stack`', 'no axis names'):
      TrainState.create(optimizers.muon(0.02), {'params': params})
    frozen = TrainState.create(
      optimizers.muon(0.02), {'params': params}, wrt='w'
    )
    self.assertEqual(_with_muon(frozen), {'w'})

  @parameterized.parameters(
    (('l i (h d) -> l h i d', {'h': 2}), (3, 4, 2, 3), (1, 3)),
    (('... o -> (...) o',), (3, 4, 6), ((0, 1), 2)),
    (('... i o -> ... o i',), (3, 4, 6), (2, 1)),
    (('l i o -> 1 i (o l)',), (3, 4, 6), (1, (2, 0))),
  )
  def test_a_pattern_equals_dimension_numbers(self, rule, split, numbers):
    model = {'w': ((3, 4, 6), ('layers', 'vocab', 'embed'))}
    optimizer = optimizers.muon(0.02, matrices=[('w', *rule), ('.*', None)])
    params, *grads = (_random(model, i)['w'].reshape(split) for i in range(3))
    expected = _by_optax([params], [Numbers(*numbers)], [[x] for x in grads])
    actual = _two_steps(_state(optimizer, model), model).params['w']
    _assert_close(actual.reshape(split), expected[0])

  @parameterized.parameters(
    ([('w', 'l i (h d) -> l h i d')], 'give the sizes'),
    ([('w', 'i o -> o i')], 'does not fit `w`'),
    ([('w', 'l i o -> (l i o)')], 'needs two axes'),
    ([('v', None)], 'matches no parameter'),
    (('w', 'l i o -> l i o'), 'Give a list of (regex, pattern)'),
  )
  def test_a_bad_entry_is_refused(self, matrices, message):
    with self.assertSays(message):
      optimizer = optimizers.muon(0.02, matrices=matrices)
      _state(optimizer, {'w': ((3, 4, 6), (None,) * 3)})

  def test_the_log_says_once_where_each_parameter_went(self):
    with self.assertLogs('absl', 'INFO') as logs:
      _state(optimizers.low_precision(optimizers.muon(0.02), slots='int8'))
    [message] = [line for line in logs.output if 'Muon' in line]
    self.assertIn('query: Muon, 3 of 8 by 12', message)
    self.assertIn('tokens: AdamW', message)

  def test_matrices_of_the_trainers_t5_are_found_by_name(self):
    config = t5.T5Config(16, 'float32', 8, 2, 1, 1, 4, 16)
    tokens = jnp.ones((1, 2), int)
    batch = {'encoder_input_tokens': tokens, 'decoder_input_tokens': tokens}
    state = jax.eval_shape(
      lambda: TrainState.create(
        optimizers.muon(0.02), t5.T5(config).init(jax.random.key(0), batch)
      )
    )
    layers = collections.Counter(x.split('/')[-2] for x in _with_muon(state))
    attention = dict.fromkeys(['query', 'key', 'value', 'out'], 3)
    others = dict.fromkeys(['wi_0', 'wi_1', 'wo', 'relpos_bias'], 2)
    self.assertEqual(layers, attention | others)

  @pytest.mark.slow
  def test_the_llama_example_steps_as_with_optax(self):
    llama = importlib.import_module('examples.llama')
    config = dict(
      hidden_size=8,
      intermediate_size=12,
      num_attention_heads=4,
      num_key_value_heads=2,
      num_hidden_layers=3,
      vocab_size=10,
      rms_norm_eps=1e-5,
    )
    with jax.set_mesh(llama.make_mesh(config)):
      model = jax.tree.map(jnp.float32, llama.Llama(config, nnx.Rngs(0)))
      state = TrainState.create(optimizers.muon(0.02), model)
      params = jax.device_get(state.params)
      stepped = jax.jit(_step)(state, state.params)
    layers = {
      **dict.fromkeys(['q', 'kv'], Numbers(1, (2, 3, 4))),
      **dict.fromkeys(['down', 'lora_a', 'lora_b'], Numbers(1, 2)),
      **dict.fromkeys(['norm', 'mlp_norm']),
      'o': Numbers((1, 2, 3), 4),
      'up': Numbers(1, (2, 3)),
    }
    numbers = {'embed': None, 'head': None, 'norm': None, 'layers': layers}
    _assert_close(stepped.params, _by_optax(params, numbers, [params]))

  def test_scanned_linen_layers_step_as_with_optax(self):
    class Layer(nn.Module):
      @nn.compact
      def __call__(self, x, _):
        init = nn.initializers.normal()
        init = nn.with_logical_partitioning(init, ('embed', 'mlp'))
        return nn.Dense(4, kernel_init=init, use_bias=False)(x), None

    model = nn.scan(
      Layer,
      variable_axes={'params': 1},
      split_rngs={'params': True},
      length=3,
      metadata_params={nn.PARTITION_NAME: 'layers'},
    )()
    variables = model.init(jax.random.key(0), jnp.ones(4), None)
    state = TrainState.create(optimizers.muon(0.02), variables)
    expected = _by_optax(state.params, Numbers(0, 2), [state.params])
    _assert_close(state.apply_gradient(state.params).params, expected)


class MeshTest(support.TestCase):
  @classmethod
  def setUpClass(cls):
    super().setUpClass()
    cls.expected = _expected(MODEL)

  def _check(self, layout, **options):
    partitioner = _partitioner(layout, **options)
    state = partitioner.init(lambda: _state(optimizers.muon(0.02)))
    state = _two_steps(state, MODEL, _partitioned_step(partitioner, state))
    _assert_close(state.params, self.expected)

  @parameterized.parameters(
    ('replicated', {'shard_optimizer_state': True}),
    ('hybrid', {'explicit': True, 'offload_optimizer_state': True}),
    ('all_axes', {}),
  )
  def test_steps_equal_those_of_optax(self, layout, options):
    if options.get('offload_optimizer_state'):
      versions.needs_jax((0, 10), 'cannot offload on several CPU devices')
    self._check(layout, **options)

  @parameterized.product(
    layout=[*LAYOUTS], explicit=(False, True), zero=(False, True)
  )
  @pytest.mark.slow
  def test_steps_equal_those_of_optax_in_every_layout(
    self, layout, explicit, zero
  ):
    self._check(layout, explicit=explicit, shard_optimizer_state=zero)

  @parameterized.parameters(False, True)
  def test_fsdp_uses_no_collective_but_all_to_all(self, explicit):
    partitioner = _partitioner('fsdp', explicit=explicit)
    state = partitioner.abstract_init(lambda: _state(optimizers.muon(0.02)))
    step = _partitioned_step(partitioner, state)
    compiled = step.lower(state, state.params).compile()
    self.assertEqual(_collectives(compiled), {'all-to-all'})

  @parameterized.parameters(
    (jax.P(), {'all-gather'}), (jax.P(None, 'x'), {'all-to-all'})
  )
  def test_arrays_without_names_keep_their_shardings(self, spec, collectives):
    model = {'w': ((3, 8, 16), None, (1, 2))}
    mesh = jax.sharding.Mesh(jax.devices(), ('x',))
    params, grads = jax.device_put(
      [_random(model, seed) for seed in range(2)],
      jax.NamedSharding(mesh, spec),
    )
    optimizer = optimizers.muon(0.02, matrices=[('w', 'l i o -> l i o')])
    state = TrainState.create(optimizer, {'params': params})
    compiled = jax.jit(_step).lower(state, grads).compile()
    self.assertEqual(_collectives(compiled), collectives)
    expected = _by_optax(_random(model, 0), Numbers(1, 2), [_random(model, 1)])
    for stepped in (compiled(state, grads), _step(state, grads)):
      _assert_close(stepped.params, expected)
      for x in jax.tree.leaves(stepped):
        if x.ndim == 3:
          self.assertTrue(x.sharding.is_equivalent_to(grads['w'].sharding, 3))

  @parameterized.parameters('replicated', 'hybrid')
  def test_each_matrix_is_orthogonalised_once(self, layout):
    seen = []

    def record(matrix, _):
      jax.debug.callback(lambda x: seen.append(x.tolist()), matrix)
      return -matrix

    x = np.arange(11 * 4 * 2, dtype=np.float32).reshape(11, 4, 2)
    mesh = _partitioner(layout).mesh
    spec = jax.P(None, LAYOUTS[layout][1].get('embed'))
    view = _matrices.from_names('x', x.shape, ('layers', 'embed', 'mlp'))
    with jax.set_mesh(mesh):
      result = _matrix_exchange.map_matrices(
        record, 0.0, {0: x}, {0: view}, {0: spec}, mesh.abstract_mesh
      )
    np.testing.assert_array_equal(result[0], -x)
    jax.effects_barrier()
    self.assertCountEqual(seen, x.tolist())

  def test_a_run_resumes_on_another_mesh(self):
    def make_state():
      return _state(optimizers.muon(0.02), SMALL)

    first, second = _partitioner('fsdp'), _partitioner('tensor', explicit=True)
    state = first.init(make_state)
    state = _partitioned_step(first, state)(state, _random(SMALL, 1))
    checkpoints.save(self.tmp / 'step', state)
    resumed = checkpoints.restore_or_init(
      self.tmp / 'step', make_state, partitioner=second, required=True
    ).state
    testing.assert_states_equal(resumed, state)
    momentum = resumed.param_states.inner_states['muon'].inner_state[0].mu
    self.assertEqual(
      momentum['query'].sharding, resumed.params['query'].sharding
    )
    resumed = _partitioned_step(second, resumed)(resumed, _random(SMALL, 2))
    _assert_close(resumed.params, _expected(SMALL))

  def test_a_plan_counts_one_slot_for_a_matrix_and_two_for_the_rest(self):
    state = jax.eval_shape(lambda: _state(optimizers.muon(0.02), SMALL))
    layouts = memory.plan(state, devices=1)
    values = 8 * 3 * 2 * 6 + 8 * 8 + 2 * 3 * 8
    self.assertBetween(layouts[0].slots, 4 * values, 4 * values + 32)


class WithOtherFeaturesTest(support.TestCase):
  def test_checkpoint_of_optax_muon_resumes(self):
    model = {'first': MODEL['first'], 'bias': ((8,), ('mlp',), None)}
    theirs = optimizers.wrap_optax_optimizer(optax.contrib.muon)(0.02)
    checkpoints.save(
      self.tmp / 'step', _step(_state(theirs, model), _random(model, 1))
    )
    state = checkpoints.restore(
      self.tmp / 'step', _state(optimizers.muon(0.02), model)
    ).state
    _assert_close(_step(state, _random(model, 2)).params, _expected(model))

  def test_muon_gets_axis_names_inside_other_optimizers(self):
    members = [
      ('query|norm', optimizers.muon(0.02)),
      ('first', optimizers.muon(0.02, matrices=[('first', 'i o -> i o')])),
    ]
    optimizer = optimizers.low_precision(optimizers.MultiOptimizer(members))
    state = _two_steps(_state(optimizer, SMALL), SMALL)
    _assert_close(state.params, _expected(SMALL))

  def test_int8_slots_give_nearly_the_same_steps(self):
    model = {'w': ((2, 64, 64), ('layers', 'embed', 'mlp'), (1, 2))}
    optimizer = optimizers.low_precision(optimizers.muon(0.02), slots='int8')
    state = _two_steps(_state(optimizer, model), model)
    self.assertIn(jnp.int8, [x.dtype for x in jax.tree.leaves(state)])
    _assert_close(state.params, _expected(model), atol=5e-4)

  def test_many_states_step_under_vmap_on_a_mesh(self):
    with jax.set_mesh(jax.sharding.Mesh(jax.devices(), ('x',))):
      model = {'w': ((3, 8, 4), ('layers', None, None), (1, 2))}
      states = jax.vmap(
        lambda: _state(optimizers.muon(0.02), model), axis_size=2
      )()
      step = jax.jit(jax.vmap(_step, (0, None)))
      params = _two_steps(states, model, step).params
    _assert_close(params['w'][1], _expected(model)['w'])
