"""Tests the roles of a state's leaves, and how `params_only` uses them."""

import dataclasses
from typing import Any

from absl.testing import parameterized
from flax import linen as nn
from flax import nnx
from flax import serialization
from flax.training import train_state as flax_train_state
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

from tests import support
import trainstate
from trainstate import adafactor
from trainstate import checkpoints
from trainstate import extras
from trainstate import optimizers
from trainstate import testing
from trainstate._tree import _serialization

Error = checkpoints.CheckpointError
create = trainstate.TrainState.create


class FlaxState(flax_train_state.TrainState):
  target: Any
  batch_stats: Any
  key: Any


@dataclasses.dataclass
class OwnState:
  """A state whose state dict has a layout of its own."""

  params: Any
  param_states: Any
  step: Any

  def state_dict(self):
    return {'net': self.params, 'target': self.param_states, 'n': self.step}

  def restore_state(self, tree):
    return OwnState(tree['net'], tree['target'], tree['n'])


def weights(value):
  return {'w': jnp.full(2, float(value))}


def nnx_model(seed, cache=True):
  """Returns an NNX model in which every leaf depends on the seed."""

  class KeyValues(nnx.Cache):
    pass

  class Model(nnx.Module):
    def __init__(self):
      rngs = nnx.Rngs(seed)
      self.layers = nnx.List([nnx.Linear(2, 2, use_bias=False, rngs=rngs)])
      self.mean = nnx.BatchStat(jnp.full(2, float(seed)))
      self.dropout = nnx.Dropout(0.5, rngs=rngs)
      self.dropout.rngs.count[...] += seed
      if cache:
        self.cache = KeyValues(jnp.full(seed + 1, float(seed)))

  return Model()


def flat(tree):
  entries = _serialization.FlatTree(tree).entries
  return {p: x.value for p, x in entries.items() if hasattr(x.value, 'shape')}


class Case(support.TestCase):
  def restore(self, saved, target, **options):
    checkpoints.save(self.tmp / 'c', saved, overwrite=True)
    return checkpoints.restore(self.tmp / 'c', target, **options)

  def leaves(self, tree, **options):
    checkpoints.save(self.tmp / 'c', tree, overwrite=True, **options)
    return checkpoints.inspect(self.tmp / 'c').leaves

  def assert_takes(self, make, expected):
    """Asserts that `params_only` loads these leaves, and keeps the rest."""
    saved, target = make(1), make(2)
    result = self.restore(saved, target, params_only=True)
    self.assertCountEqual(result.report.loaded, expected)
    testing.assert_states_equal(
      flat(result.state),
      {**flat(target), **{path: flat(saved)[path] for path in expected}},
    )


class DeclaredTest(Case):
  def test_a_state_stores_its_roles_and_owners(self):
    variables = {
      'params': weights(1),
      'batch_stats': weights(1),
      'cache': weights(1),
    }
    side = {'ema': extras.Ema.create(weights(1)), 'rng': jax.random.key(0)}
    state = create(optimizers.adam(0.1), variables, extras=side)
    leaves = self.leaves({'run': state, 'epoch': 3})
    self.assertEqual(
      {path: (x.role, x.owner) for path, x in leaves.items()},
      {
        'epoch': (None, None),
        'run/target/w': ('parameter', None),
        'run/state/step': ('step', None),
        'run/state/param_states/0/count': ('slot', None),
        'run/state/param_states/0/mu/w': ('slot', 'run/target/w'),
        'run/state/param_states/0/nu/w': ('slot', 'run/target/w'),
        'run/flax_mutables/batch_stats/w': ('mutable', None),
        'run/flax_mutables/cache/w': ('cache', None),
        'run/extras/ema/params/w': ('extra', 'run/target/w'),
        'run/extras/rng': ('random', None),
      },
    )
    (slot,) = self.leaves(state, select='.*/mu/w').values()
    self.assertEqual((slot.role, slot.owner), ('slot', 'target/w'))

  @parameterized.product(
    optimizer=(optimizers.adam(0.1), adafactor.Adafactor(0.1)),
    names=(('v', 'w'), ('w', 'mu/w', '0/mu/w'), ('m', 'a/m', 'a/v_row')),
  )
  def test_parameters_named_like_slots_get_the_right_slots(
    self, optimizer, names
  ):
    def make(prefix, seed):
      specs = {prefix + name: ((2,), ('mlp',)) for name in names}
      return support.make_state(optimizer, specs, seed)

    saved = support.stepped(make('', 1))
    owners = [x.owner for x in self.leaves(saved).values() if x.owner]
    each = 2 if optimizer.name == 'adam' else 4
    self.assertCountEqual(owners, [f'target/{name}' for name in names] * each)
    moved = self.restore(
      saved, make('x/', 2), assignment_map=[('target/x/(.*)', r'target/\1')]
    )
    testing.assert_states_equal(moved.state, support.stepped(make('x/', 1)))

  def test_slots_follow_their_parameter_out_of_another_state(self):
    a, b = (support.stepped(support.make_state(seed=n)) for n in (1, 2))
    result = self.restore(
      {'a': a, 'b': b},
      support.make_state(),
      assignment_map=[('(.*)', r'b/\1')],
      allow_unused='a/.*',
    )
    testing.assert_states_equal(result.state, b)

  def test_save_does_not_reuse_the_description_of_another_tree(self):
    weak, strong = jnp.asarray(1.0), jnp.float32(1)
    values = (1, 2, weak, strong, jnp.int32(1), jnp.ones(2), np.ones(2), None)
    trees = [{'a': [x]} for x in values] + [{'a': (1,)}, {'a': {'0': 1}}]
    for tree in trees:
      restored = self.restore(tree, {'a': None}).state
      self.assertEqual(repr(restored), repr(tree))
    for name in ('embed', 'mlp'):
      state = support.make_state(specs={'w': ((2,), (name,))})
      self.assertEqual(self.leaves(state)['target/w'].axes, (name,))

  def test_flax_train_state_has_roles_and_owners(self):
    def make(n):
      state = FlaxState.create(
        apply_fn=None,
        params=weights(n),
        tx=optax.adam(0.1),
        target=weights(n),
        batch_stats=weights(n),
        key=jax.random.key(n),
      )
      return state.apply_gradients(grads=weights(n))

    self.assert_takes(make, ['params/w', 'batch_stats/w'])
    self.assertEqual(self.leaves(make(1))['opt_state/0/mu/w'].owner, 'params/w')

  def test_params_only_finds_parameters_in_a_custom_layout(self):
    self.assert_takes(
      lambda n: OwnState(weights(n), weights(n), jnp.int32(n)), ['net/w']
    )

  @parameterized.parameters('module', 'state', 'pair', 'optax', 'ours', 'copy')
  def test_params_only_skips_nnx_rngs_caches_and_slots(self, form):

    def make(seed):
      model = nnx_model(seed)
      state, tx = nnx.state(model), optax.adam(0.1)
      return {
        'module': lambda: model,
        'state': lambda: state,
        'pair': lambda: {
          'm': model,
          'o': nnx.Optimizer(model, tx, wrt=nnx.Param),
        },
        'optax': lambda: {
          'm': state,
          'o': tx.init(nnx.state(model, nnx.Param)),
        },
        'ours': lambda: create(optimizers.adam(0.1), state),
        'copy': lambda: {'params': state, 'ema': nnx.state(nnx_model(seed))},
      }[form]()

    home = {'pair': 'm/', 'optax': 'm/', 'copy': 'params/'}.get(form, '')
    expected = [f'{home}layers/0/kernel/value', f'{home}mean/value']
    if form == 'ours':
      expected = ['target/layers/0/kernel', 'flax_mutables/batch_stats/mean']
    self.assert_takes(make, expected)
    if form in ('pair', 'optax'):
      owners = [x.owner for x in self.leaves(make(1)).values() if x.owner]
      self.assertEqual(owners, expected[:1] * 2)

  def test_params_only_leaves_an_empty_cache_empty(self):
    def make(cache):
      return create(None, {'params': weights(1), 'cache': cache})

    result = self.restore(make(weights(1)), make({}), params_only=True)
    self.assertEqual(result.report.loaded, ['target/w'])


class GuessedTest(Case):
  @parameterized.parameters('params', 'online')
  def test_params_only_raises_if_two_subtrees_may_be_parameters(self, other):
    def make(n):
      return {other: weights(n), 'target': weights(n + 10)}

    with self.assertSays(f'`{other}` and `target`', error=Error):
      self.restore(make(1), make(2), params_only=True)
    with self.assertSays(f'`{other}` and `target`', error=Error):
      self.restore(
        make(1), create(None, {'params': weights(0)}), params_only=True
      )
    testing.assert_states_equal(self.restore(make(1), make(2)).state, make(1))
    told = self.restore(
      make(1),
      create(None, {'params': weights(0)}),
      params_only=True,
      assignment_map=[('target/(.*)', rf'{other}/\1')],
      allow_unused='target/.*',
    )
    testing.assert_states_equal(told.state.params, weights(1))

  @parameterized.named_parameters(
    ('flax', ('params', 'target', 'opt_state', 'step'), ['params/w']),
    ('no_step', ('params', 'target/x', 'opt_state'), ['params/w']),
    (
      'variables',
      ('params', 'batch_stats', 'cache'),
      ['params/w', 'batch_stats/w'],
    ),
    ('other_name', ('model', 'opt_state', 'step', 'rng', 'seed'), ['model/w']),
    (
      'nested',
      ('a/params', 'a/cache', 'b/params'),
      ['a/params/w', 'b/params/w'],
    ),
    ('t5x', ('target', 'state/step', 'flax_mutables/RngCount'), ['target/w']),
  )
  def test_params_only_finds_the_model_in_plain_trees(self, parts, expected):
    def make(n):
      special = {
        'step': n,
        'state/step': n,
        'rng': jax.random.PRNGKey(n),
        'seed': jax.random.key(n),
      }
      return support.nested({p: special.get(p, weights(n)) for p in parts})

    self.assert_takes(make, expected)

  def test_uint32_weights_named_key_are_not_taken_for_prng_keys(self):
    def make(n):
      packed = jnp.full((3, 8), n, jnp.uint32)
      return {'a': {'key': packed}, 'b': {'key': {'codes': packed[:, :2]}}}

    self.assert_takes(make, ['a/key', 'b/key/codes'])


class ForeignLayoutTest(Case):
  def orbax(self, tree):
    with ocp.StandardCheckpointer() as writer:
      writer.save(self.tmp / 'orbax', tree)
    return self.tmp / 'orbax'

  @parameterized.parameters('orbax', 'msgpack')
  def test_boxed_linen_parameters_restore_from_other_formats(self, kind):
    init = nn.with_logical_partitioning(nn.initializers.normal(), ('a', 'b'))
    model = nn.Dense(3, kernel_init=init)

    def make(seed):
      params = model.init(jax.random.key(seed), jnp.ones(2))['params']
      return {'params': params, 'opt_state': optax.trace(0.5).init(params)}

    saved, path = make(0), self.tmp / 'c.msgpack'
    if kind == 'orbax':
      path = self.orbax(saved)
    else:
      path.write_bytes(serialization.to_bytes(saved))
    testing.assert_states_equal(checkpoints.restore(path, make(1)).state, saved)
    state = checkpoints.restore(
      path,
      create(optimizers.sgd(0.1), {'params': make(1)['params']}),
      params_only=True,
      assignment_map=[('target/(.*)', r'params/\1')],
    ).state
    np.testing.assert_array_equal(
      state.params['kernel'], saved['params']['kernel'].value
    )

  def test_plain_dict_with_the_key_value_is_not_unboxed(self):
    with self.assertSays('Not in the checkpoint: a', error=Error):
      self.restore({'a': {'value': np.ones(2)}}, {'a': np.ones(2)})
    path = self.orbax({'a': {'value': np.ones(2), 'b': np.ones(2)}})
    with self.assertSays('Not in the checkpoint: a', error=Error):
      checkpoints.restore(path, {'a': np.ones(2)}, allow_unused='a/b')

  @parameterized.parameters('orbax', 'pure', 'ours')
  def test_saved_nnx_state_warm_starts_a_train_state(self, kind):

    def make_state(seed=2):
      return create(optimizers.adam(0.1), nnx.state(nnx_model(seed)))

    saved, path = nnx.state(nnx_model(1)), self.tmp / 'c'
    if kind == 'ours':
      checkpoints.save(path, saved)
    else:
      path = self.orbax(nnx.to_pure_dict(saved) if kind == 'pure' else saved)
    result = checkpoints.restore_or_init(path, make_state, params_only=True)
    loaded = ['target/layers/0/kernel', 'flax_mutables/batch_stats/mean']
    testing.assert_states_equal(
      flat(result.state),
      {**flat(make_state()), **{p: flat(make_state(1))[p] for p in loaded}},
    )
    with self.assertSays('params_only=True', error=Error):
      checkpoints.restore_or_init(path, make_state)

  def test_leaf_that_assignment_map_leaves_out_keeps_its_value(self):
    def make(n):
      return {'body': weights(n), 'head': weights(n)}

    result = self.restore(
      make(1),
      create(None, {'params': make(2)}),
      params_only=True,
      assignment_map=[('target/(body/.*)', r'\1')],
      allow_missing='target/head/.*',
      allow_unused='head/.*',
    )
    testing.assert_states_equal(
      result.state.params, {'body': weights(1), 'head': weights(2)}
    )
