"""Tests states that are made from an NNX module."""

import functools
import pickle
import re

from absl.testing import parameterized
from flax import linen as nn
from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests import support
from tests import versions
from trainstate import TrainState
from trainstate import adafactor
from trainstate import checkpoints
from trainstate import optimizers
from trainstate import testing

P = jax.sharding.PartitionSpec
X = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)


class Everything(nnx.Module):
  """Scanned layers, tied weights, a list, dropout, BatchNorm and a constant."""

  def __init__(self, seed=0):
    rngs = nnx.Rngs(seed)
    keys = jax.random.split(rngs(), 3)
    self.stack = nnx.vmap(lambda k: nnx.Linear(4, 4, rngs=nnx.Rngs(k)))(keys)
    # There are more than ten, because '10' sorts before '2'.
    self.gains = nnx.List(
      [nnx.Param(jnp.float32(1 + i / 99)) for i in range(11)]
    )
    self.first = nnx.Linear(4, 4, use_bias=False, rngs=rngs)
    self.last = nnx.Linear(4, 4, use_bias=False, rngs=rngs)
    self.last.kernel = self.first.kernel
    self.norm = nnx.BatchNorm(4, rngs=rngs)
    self.dropout = nnx.Dropout(0.5, rngs=rngs)
    self.table = jnp.arange(4.0)

  def __call__(self, x):
    x = self.dropout(self.norm(self.first(x)))
    scan = nnx.scan(
      lambda x, layer: jnp.tanh(layer(x)),
      in_axes=(nnx.Carry, 0),
      out_axes=nnx.Carry,
    )
    x = scan(x, self.stack)
    for i, gain in enumerate(self.gains):
      x = x * gain + i
    return self.last(x + self.table) / 99


def loss(model):
  return jnp.mean(model(X) ** 2)


def step(state, wrt=nnx.Param):
  model = state.to_module()
  grads = nnx.grad(loss, argnums=nnx.DiffState(0, wrt))(model)
  return state.apply_gradient(grads, flax_mutables=model)


def lora(**options):
  return nnx.LoRALinear(4, 4, lora_rank=2, rngs=nnx.Rngs(0), **options)


class ModuleTest(support.TestCase):
  def test_state_trains_like_nnx_optimizer_and_resumes(self):
    def make_state():
      return TrainState.create(optimizers.sgd(0.1, momentum=0.9), Everything())

    model = Everything()
    optimizer = nnx.Optimizer(
      model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param
    )
    theirs = nnx.jit(lambda m, o: o.update(m, nnx.grad(loss)(m)))
    ours = jax.jit(step, donate_argnums=0)
    checkpoints.save(self.tmp, ours(make_state()))
    state = ours(checkpoints.restore_or_init(self.tmp, make_state).state)
    for _ in range(2):
      theirs(model, optimizer)
    result = state.to_module()
    testing.assert_states_equal(nnx.state(result), nnx.state(model), atol=1e-6)
    self.assertIs(result.first.kernel, result.last.kernel)
    self.assertEqual(result.dropout.rngs.count[...], 2)
    self.assertEqual(ours._cache_size(), 1)

    loaded = checkpoints.load(self.tmp)['target']
    for each in (state, state.for_inference()):
      replaced = each.replace_params(loaded)
      self.assertEqual(jax.tree.structure(replaced), jax.tree.structure(each))
      self.assertEqual(
        replaced.to_module().gains[10][...], loaded['gains']['10']
      )
      self.assertEqual(
        each.to_module(loaded).gains[2][...], loaded['gains']['2']
      )

  def test_module_and_its_nnx_state_give_the_same_paths(self):
    model, optimizer = Everything(), optimizers.adam(0.1)
    testing.assert_states_equal(
      TrainState.create(optimizer, model),
      TrainState.create(optimizer, nnx.state(model)),
    )

  def test_inference_state_gives_the_module_back(self):
    model = lora()
    state = TrainState.create(optimizers.adam(0.1), model)
    for each in (state.for_inference(), TrainState.create(None, model)):
      for copy in (each, pickle.loads(pickle.dumps(each))):
        np.testing.assert_array_equal(copy.to_module()(X), model(X))

  def test_changing_the_module_leaves_the_state_unchanged(self):
    state = TrainState.create(None, nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
    model = state.to_module()
    model(X)
    model.eval()
    self.assertFalse(state.to_module().mean[...].any())
    self.assertFalse(state.to_module().use_running_average)

  def test_functions_compare_by_code_and_closure(self):
    def structure(factor):
      model = nnx.Sequential(
        nnx.Linear(2, 2, rngs=nnx.Rngs(0)),
        lambda x: x * factor,
        functools.partial(jax.nn.gelu, approximate=False),
      )
      return jax.tree.structure(TrainState.create(None, model))

    self.assertEqual(structure(2), structure(2))
    self.assertNotEqual(structure(np.ones(2)), structure(np.ones(2)))
    self.assertNotEqual(structure(2), structure(3))
    self.assertNotEqual(structure(2), structure(2.0))
    self.assertNotEqual(structure(np.ones(2)), structure(np.zeros(2)))

  def test_cache_that_is_added_after_create_is_kept(self):
    model = nnx.MultiHeadAttention(1, 4, decode=True, rngs=nnx.Rngs(0))
    state = TrainState.create(None, model)
    model.init_cache((1, 3, 4))
    state = state.replace_flax_mutables(model)

    @jax.jit
    def decode(state):
      model = state.to_module()
      model(X[None, :1])
      return state.replace_flax_mutables(model)

    self.assertEqual(decode(decode(state)).to_module().cache_index[...], 2)
    self.assertEqual(decode._cache_size(), 1)

  def test_intermediates_that_a_call_adds_are_not_kept(self):
    class Sowing(nnx.Linear):
      def __call__(self, x):
        self.seen = nnx.Intermediate(x)
        return super().__call__(x)

    state = TrainState.create(
      optimizers.sgd(0.1), Sowing(4, 4, rngs=nnx.Rngs(0))
    )
    self.assertEqual(jax.tree.structure(step(state)), jax.tree.structure(state))

  def test_gradient_may_be_a_module_or_a_tree_like_params(self):
    state = TrainState.create(optimizers.sgd(0.1), lora())
    by_module = jax.grad(loss)(state.to_module())
    by_params = jax.grad(lambda p: loss(state.to_module(p)))(state.params)
    for grads in (by_module, by_params):
      testing.assert_states_equal(state.apply_gradient(grads), step(state))

  def test_refs_become_arrays_in_the_state_and_refs_in_the_module(self):
    with nnx.var_defaults(ref=True):
      model = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    state = TrainState.create(optimizers.sgd(0.1), model)
    self.assertIsInstance(state.params['scale'], jax.Array)

    @jax.jit
    def call(state):
      model = state.to_module()
      self.assertIsInstance(model.mean.get_raw_value(), jax.Ref)
      model(X)
      return state.replace_flax_mutables(model)

    self.assertTrue(call(state).to_module().mean[...].any())

  def test_to_module_raises_without_a_module_or_a_variable(self):
    state = TrainState.create(None, lora())
    with self.assertSays('not made from an NNX module'):
      TrainState.create(None, nnx.state(lora())).to_module()
    with self.assertSays('no value for `bias`'):
      state.to_module({'kernel': X})


class WrtTest(support.TestCase):
  def test_lora_on_an_explicit_mesh_resumes_without_recompiling(self):
    def make_state():
      model = lora(kernel_metadata=versions.nnx_axes((None, 'tensor')))
      return TrainState.create(optimizers.adamw(0.1), model, wrt=nnx.LoRAParam)

    @functools.partial(jax.jit, donate_argnums=0)
    def train_step(state):
      model = state.to_module()
      grads = nnx.grad(
        lambda m: jnp.mean((m.lora(X) - m.kernel[...].mean(0)) ** 2),
        argnums=nnx.DiffState(0, nnx.LoRAParam),
      )(model)
      return state.apply_gradient(grads, flax_mutables=model)

    with jax.set_mesh(versions.explicit_mesh((2, 4), ('fsdp', 'tensor'))):
      state = train_step(
        checkpoints.restore_or_init(self.tmp, make_state).state
      )
      checkpoints.save(self.tmp, state)
      resumed = checkpoints.restore_or_init(self.tmp, make_state).state
      self.assertEqual(
        resumed.params['kernel'].sharding.spec, P(None, 'tensor')
      )
      testing.assert_states_equal(train_step(resumed), train_step(state))
    self.assertEqual(train_step._cache_size(), 1)

  @parameterized.parameters(
    (nnx.LoRAParam,),
    ('lora/.*',),
    (re.compile('.*lora_[ab]'),),
    (nnx.PathContains('lora'),),
    ([nnx.LoRAParam, nnx.PathContains('nothing')],),
  )
  def test_parameters_that_wrt_does_not_select_are_frozen(self, wrt):
    model = lora()
    optimizer = optimizers.adamw(0.1, weight_decay=0.5)
    state = TrainState.create(optimizer, model, wrt=wrt)
    self.assertCountEqual(state.param_states[0].mu, ['lora'])
    self.assertIn('optimizer=adamw', repr(state))
    partial, full = step(state, nnx.LoRAParam), step(state)
    testing.assert_states_equal(partial, full)
    theirs = nnx.Optimizer(
      model, optax.adamw(0.1, weight_decay=0.5), wrt=nnx.LoRAParam
    )
    theirs.update(model, nnx.grad(loss)(model))
    testing.assert_states_equal(partial.to_module(), model, atol=1e-6)

  @parameterized.parameters(
    (optimizers.adam,),
    (lambda: adafactor.Adafactor(),),
    (lambda: optimizers.low_precision(optimizers.adam(), master_weights=True),),
    (lambda: optimizers.MultiOptimizer([('.*', optimizers.lion())]),),
  )
  def test_wrt_freezes_linen_parameters_with_any_optimizer(self, optimizer):
    variables = support.variables(support.SPECS)
    variables = jax.tree.map(lambda x: x.astype(jnp.bfloat16), variables)
    if not hasattr(optimizer(), 'master_weights'):
      variables = support.variables(support.SPECS)
    state = TrainState.create(optimizer(), variables, wrt='mlp/.*')
    trained = {'mlp': state.params['mlp']}
    self.assertCountEqual(state.variables(trained)['params'], ['embed', 'mlp'])
    new = state.apply_gradient(trained, 0.5)
    testing.assert_states_equal(new.params['embed'], state.params['embed'])
    self.assertTrue((new.params['mlp']['bias'] != trained['mlp']['bias']).any())
    self.assertEmpty(
      [
        p
        for p, _ in jax.tree.leaves_with_path(new.param_states)
        if 'embed' in str(p)
      ]
    )
    support.partitioner(2, 4).get_mesh_axes(new)
    testing.assert_round_trips(new)

  @parameterized.parameters('wrt', 'member')
  def test_int8_slots_of_a_subset_resume_on_an_explicit_mesh(self, how):
    optimizer = optimizers.low_precision(optimizers.adam(0.1), slots='int8')
    if how == 'member':
      optimizer = optimizers.MultiOptimizer([('kernel', optimizer)])

    def make_state():
      model = nnx.Linear(
        64,
        128,
        param_dtype=jnp.bfloat16,
        rngs=nnx.Rngs(0),
        kernel_metadata=versions.nnx_axes(('fsdp', 'tensor')),
      )
      return TrainState.create(
        optimizer, model, wrt='kernel' if how == 'wrt' else None
      )

    step = jax.jit(lambda s: s.apply_gradient({'kernel': s.params['kernel']}))
    with jax.set_mesh(versions.explicit_mesh((2, 4), ('fsdp', 'tensor'))):
      state = step(make_state())
      checkpoints.save(self.tmp, state)
      resumed = checkpoints.restore_or_init(self.tmp, make_state).state
      testing.assert_states_equal(step(resumed), step(state))
    self.assertEqual(step._cache_size(), 1)
    codes = [x for x in jax.tree.leaves(resumed) if x.dtype == jnp.int8]
    self.assertEqual(
      [x.sharding.spec for x in codes], [P('fsdp', 'tensor')] * 2
    )

  @parameterized.parameters(False, True)
  def test_frozen_leaves_of_a_multi_optimizer_need_no_gradient(self, wrapped):
    optimizer = optimizers.MultiOptimizer(
      [('.*lora_[ab]', optimizers.adam(0.1))]
    )
    if wrapped:
      optimizer = optimizers.low_precision(optimizer)
    state = TrainState.create(optimizer, lora())
    testing.assert_states_equal(step(state, nnx.LoRAParam), step(state))
    with self.assertSays('Without a gradient: lora/lora_b.'):
      step(state, nnx.PathContains('lora_a'))

  def test_wrt_raises_if_it_selects_nothing_or_a_non_parameter(self):
    class Adapter(nnx.Variable):
      pass

    model = lora()
    model.adapter = Adapter(jnp.ones(1))
    create = functools.partial(TrainState.create, optimizers.adam(0.1))
    with self.assertSays("wrt='lora' matches no parameter", "'bias'"):
      create(model, wrt='lora')
    with self.assertSays('selects `adapter`', 'nnx.Param'):
      create(model, wrt=(nnx.LoRAParam, Adapter))
    with self.assertSays('matches no parameter'):
      create(nn.Dense(2).init(jax.random.key(0), X), wrt=nnx.LoRAParam)
    with self.assertSays('`wrt` is 3', error=TypeError):
      create(model, wrt=3)
