"""Any pytree is a model: Equinox's modules, NumPy values and Haiku's keys."""

import contextlib
import io
import pickle
from typing import Any, NamedTuple

from absl.testing import parameterized
import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from examples import equinox_model
from tests import support
from trainstate import TrainState
from trainstate import checkpoints
from trainstate import extras
from trainstate import memory
from trainstate import optimizers
from trainstate import testing

X = np.linspace(0, 1, 4, dtype=np.float32)


class Model(eqx.Module):
  mlp: eqx.nn.MLP
  dropout: eqx.nn.Dropout
  order: jax.Array
  scale: float
  mode: str

  def __init__(self, seed=0, activation=jax.nn.relu):
    self.mlp = eqx.nn.MLP(4, 4, 8, 1, activation, key=jax.random.key(seed))
    self.dropout = eqx.nn.Dropout(0.25)
    self.order, self.scale, self.mode = jnp.arange(4)[::-1], 0.5, 'sum'

  def __call__(self, x):
    x = self.dropout(self.mlp(x[self.order]), key=jax.random.key(0))
    return getattr(x, self.mode)() * self.scale


gradient = eqx.filter_grad(lambda model: model(jnp.array(X)))


def step(state):
  return extras.apply_gradient(state, gradient(state.params))


def make_state(seed=0, optimizer=None, **options):
  optimizer = optimizer or optimizers.adam(0.1)
  return TrainState.create(optimizer, Model(seed), **options)


def with_extras(seed=0):
  model = Model(seed)
  parts = {
    'ema': extras.Ema.create(model, 0.5),
    'statistics': extras.Statistics.create(model),
    'guard': extras.Guard.create(),
    'target_network': Model(seed + 1),
  }
  return TrainState.create(
    optimizers.adam(0.1), {'params': model}, extras=parts
  )


class EquinoxTest(support.TestCase):
  def assert_close(self, a, b):
    self.assertTrue(eqx.tree_equal(a, b, rtol=1e-5, atol=1e-6))

  def test_jitted_steps_match_optax_and_compile_once(self):
    model, tx = Model(), optax.adam(0.1)
    slots = tx.init(eqx.filter(model, eqx.is_inexact_array))
    for _ in range(2):
      updates, slots = tx.update(gradient(model), slots)
      model = eqx.apply_updates(model, updates)
    traces = []
    jitted = jax.jit(lambda s: traces.append(1) or step(s), donate_argnums=0)
    for _ in range(2):
      with self.assertNoWarnings():
        self.assert_close(jitted(jitted(make_state())).params, model)
    self.assertLen(traces, 1)

  def test_each_model_keeps_its_own_function(self):
    call = jax.jit(lambda state: (state, state.params(jnp.array(X))))
    for activation in (jnp.tanh, jnp.sin, lambda x: 2 * x):
      model = Model(activation=activation)
      state, result = call(TrainState.create(None, model))
      self.assertIs(state.params.mlp.activation, activation)
      np.testing.assert_allclose(result, model(X), rtol=1e-5)

  @parameterized.parameters(
    (with_extras,),
    (lambda seed=0: make_state(seed, wrt='mlp/layers/1/.*'),),
    (
      lambda seed=0: make_state(
        seed, optimizers.low_precision(optimizers.adam(0.1), slots='bfloat16')
      ),
    ),
  )
  def test_state_of_an_equinox_model_resumes(self, make):
    with self.assertNoWarnings():
      state = jax.jit(step)(make())
      checkpoints.save(self.tmp / 'step', state)
      for restored in (
        checkpoints.restore(self.tmp / 'step', jax.eval_shape(make)).state,
        checkpoints.restore_or_init(self.tmp / 'step', make, 1).state,
        make(1).restore_state(state.state_dict()),
        pickle.loads(cloudpickle.dumps(state)),
      ):
        testing.assert_states_equal(restored, state)
        self.assertEqual(restored.params(X), state.params(X))

  def test_inference_states_and_extras_hold_whole_models(self):
    state = jax.jit(step)(with_extras())
    self.assert_close(state.extras['target_network'], Model(1))
    checkpoints.save(self.tmp / 'step', state)
    target = TrainState.create(None, Model(2))
    restored = checkpoints.restore(self.tmp / 'step', target).state
    self.assert_close(jax.jit(lambda s: s)(restored).params, state.params)
    self.assert_close(state.for_inference().params, state.params)
    average = state.extras['ema'].for_inference(state).params
    self.assertNotEqual(average(X), state.params(X))

  def test_a_bare_module_takes_its_functions_from_the_target(self):
    checkpoints.save(self.tmp / 'model', Model())
    target = Model(1, jnp.tanh)
    restored = checkpoints.restore(self.tmp / 'model', target).state
    self.assert_close(restored, Model(0, jnp.tanh))

  def test_a_callable_that_may_hold_data_is_refused(self):
    class Network:
      def __call__(self):
        pass

    with self.assertSays('`model` is a Network'):
      checkpoints.save(self.tmp / 'model', {'model': Network()})

  def test_replace_params_keeps_old_static_leaves_only_if_given_none(self):
    state = make_state().replace_params(eqx.nn.inference_mode(Model(1)))
    self.assertIs(jax.jit(lambda s: s)(state).params.dropout.inference, True)
    arrays = eqx.filter(Model(2), eqx.is_array)
    self.assert_close(make_state().replace_params(arrays).params, Model(2))

  def test_a_gradient_for_a_python_number_warns(self):
    state = make_state()
    grads = eqx.tree_at(
      lambda m: m.scale,
      gradient(state.params),
      jnp.ones(()),
      is_leaf=lambda x: x is None,
    )
    with self.assertWarnsRegex(UserWarning, '`scale`'):
      state.apply_gradient(grads)

  def test_a_partitioner_shards_the_slots(self):
    partitioner = support.partitioner(4, 2, shard_optimizer_state=True)
    state = partitioner.init(with_extras)
    axes = partitioner.get_mesh_axes(state)
    state = partitioner.partition(step, (axes,), axes)(state)
    self.assert_close(state.params, jax.jit(step)(with_extras()).params)
    self.assertGreater(memory.per_device(state)['params'], 0)
    self.assertTrue(memory.plan(state, mesh={'data': 4}))

  def test_state_passes_through_vmap_and_fori_loop(self):
    def run(seed):
      return jax.lax.fori_loop(0, 2, lambda _, s: step(s), make_state(seed))

    states = jax.eval_shape(jax.vmap(run), jnp.arange(3))
    self.assertEqual(states.params.mlp.layers[0].weight.shape, (3, 8, 4))
    self.assertIs(states.params.mlp.activation, jax.nn.relu)

  def test_the_example_resumes_on_another_mesh(self):
    with contextlib.redirect_stdout(io.StringIO()) as output:
      with self.assertNoWarnings():
        equinox_model.main(self.tmp)
      state = equinox_model.train(self.tmp, (2, 4), steps=51)
    self.assertRegex(output.getvalue(), r'25 to 50 on \(1, 8\): loss 0\.0')
    for tree in (state.params, state.param_states[0].mu):
      weight = tree.layers[0].weight
      self.assertEqual(weight.sharding.shard_shape((32, 8)), (8, 8))


class Layer(NamedTuple):
  weight: jax.Array
  activation: Any
  mode: str


class OtherPytreesTest(support.TestCase):
  @parameterized.parameters(
    (lambda layer: layer,),
    (lambda layer: {'params': [layer, ()]},),
    (lambda layer: {'params': layer._asdict()},),
  )
  def test_functions_and_strings_are_static(self, wrap):
    def make(value):
      model = wrap(Layer(jnp.full(2, value), jnp.tanh, 'sum'))
      params = model['params'] if isinstance(model, dict) else model
      ema = {'ema': extras.Ema.create(params)}
      return TrainState.create(optimizers.adam(0.1), model, extras=ema)

    state = jax.jit(lambda s: extras.apply_gradient(s, s.params))(make(1.0))
    # A function that `jax.jit` made loses some attributes in a pickle.
    checkpoints.save(self.tmp / 'step', pickle.loads(cloudpickle.dumps(state)))
    for restored in (
      checkpoints.restore(self.tmp / 'step', make(2.0)).state,
      checkpoints.restore_or_init(self.tmp / 'step', make, 2.0).state,
      make(2.0).restore_state(state.state_dict()),
    ):
      testing.assert_states_equal(restored, state)
      self.assertEqual(jax.tree.structure(restored), jax.tree.structure(state))


class NumpyTest(support.TestCase):
  def make_state(self):
    variables = {'params': {'w': np.ones(3)}, 'stats': {'m': np.float64(0.1)}}
    seen = {'seen': np.zeros(3, np.int64), 'phase': np.ones(1, complex)}
    return TrainState.create(optimizers.adam(0.1), variables, extras=seen)

  @parameterized.parameters(0, 1)
  def test_a_state_of_64_bit_values_resumes(self, steps):
    state = self.make_state()
    state = support.stepped(state) if steps else state
    checkpoints.save(self.tmp / 'step', state)
    for target in (self.make_state(), jax.eval_shape(self.make_state)):
      restored = checkpoints.restore(self.tmp / 'step', target).state
      testing.assert_states_equal(
        support.stepped(restored), support.stepped(state)
      )

  def test_an_integer_that_jit_would_wrap_is_refused(self):
    state = self.make_state().replace_extras(seen=np.full(3, 2**40))
    checkpoints.save(self.tmp / 'step', state)
    with self.assertSays('extras/seen', 'int32'):
      checkpoints.restore(self.tmp / 'step', jax.eval_shape(self.make_state))


class SlashTest(support.TestCase):
  VARIABLES = {'params': {'mlp/a': {'w': X}, 'mlp/b': {'w': X}}}

  @parameterized.parameters('mlp/b/w', 'mlp%2Fb/w', '(?!mlp/a).*', '.*%2Fb/.*')
  def test_regex_matches_a_slash_in_a_key_plain_or_escaped(self, regex):
    sgd = optimizers.sgd(1.0)
    for state in (
      TrainState.create(sgd, self.VARIABLES, wrt=regex),
      TrainState.create(
        optimizers.MultiOptimizer([(regex, sgd)]), self.VARIABLES
      ),
    ):
      params = state.apply_gradient(state.params).params
      np.testing.assert_array_equal(params['mlp/a']['w'], X)
      np.testing.assert_array_equal(params['mlp/b']['w'], 0)

  def test_load_selects_a_key_by_its_escaped_slash(self):
    checkpoints.save(self.tmp / 'step', TrainState.create(None, self.VARIABLES))
    loaded = checkpoints.load(self.tmp / 'step', select='target/mlp%2Fb/w')
    self.assertEqual(list(loaded['target']), ['mlp/b'])
