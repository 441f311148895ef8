"""Tests `to_stored` and `from_stored` against `export` and `restore`."""

import functools

from absl.testing import parameterized
from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests import own_optimizers
from tests import support
from tests.checkpoints import weight_map_test
import trainstate
from trainstate import checkpoints
from trainstate import extras
from trainstate import optimizers
from trainstate import testing
from trainstate._tree import _shardings

Error = checkpoints.CheckpointError
Rule = checkpoints.Rule
WeightMap = checkpoints.WeightMap
AUTO, EXPLICIT = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit
MESHES = [
  ('auto', (AUTO, AUTO)),
  ('explicit', (EXPLICIT, EXPLICIT)),
  ('mixed', (AUTO, EXPLICIT)),
]
assert_same_bits = weight_map_test.assert_same_bits


def in_place(x):
  x *= 0.3
  x += 0.7
  return x


# XLA would fuse, reorder or keep more precision in each of these.
FUNCTIONS = [
  lambda x: x + 1 - 1,
  lambda x: x * 0.3 + 0.7,
  lambda x: x / 3,
  lambda x: x * np.sqrt(2048),
  lambda x: np.where(x > 0, np.sqrt(np.abs(x)), -x),
  lambda x: x.astype(np.float32) * 1.1,
  lambda x: jnp.negative(x),
  in_place,
]


def make_mesh(types, shape=(2, 4)):
  return jax.make_mesh(shape, ('x', 'y'), axis_types=types)


def random_shardings(rng, mesh, arrays):
  specs = {
    name: weight_map_test.random_target(rng, x).sharding.spec
    for name, x in arrays.items()
  }
  return {name: jax.NamedSharding(mesh, spec) for name, spec in specs.items()}


def assert_sharded_as(arrays, shardings):
  for name, x in arrays.items():
    assert x.sharding.is_equivalent_to(shardings[name], x.ndim), name


class Case(support.TestCase):
  def exported(self, tree, table=None, **options):
    folder = self.tmp / 'out'
    checkpoints.export(
      tree, folder, weight_map=table, overwrite=True, **options
    )
    return checkpoints.load(folder)

  def restored(self, tensors, target, table, **options):
    self.exported(tensors)
    path = self.tmp / 'out'
    return checkpoints.restore(path, target, weight_map=table, **options).state


class PropertyTest(Case):
  def check(self, seed):
    """Checks both directions for one random rule, dtype, mesh and sharding."""
    rng = np.random.default_rng(seed)

    def pick(*options):
      return options[rng.integers(len(options))]

    def values(arrays, dtype):
      return {
        name: (rng.normal(size=x.shape) * 9).astype(dtype)
        for name, x in arrays.items()
      }

    example = weight_map_test.Example.make(rng)
    plain, dtype = example.rule, pick('float32', 'bfloat16', 'float16', 'int8')
    is_float = dtype != 'int8'
    other = pick(dtype, 'float32', 'bfloat16') if is_float else dtype
    options = dict(sizes=plain.sizes, concat=plain.concat)
    if is_float and rng.random() < 0.6:
      options |= dict(load=pick(*FUNCTIONS), save=pick(*FUNCTIONS))
    names = [plain.stored, 'tied.' + plain.stored][: pick(1, 1, 2)]
    rules = [Rule(n, plain.ours, plain.pattern, **options) for n in names]
    table = WeightMap(rules, ignore='tied.*')
    mesh, jitted = make_mesh(pick(*MESHES)[1]), rng.random() < 0.7

    def run(function, out_shardings, *args):
      if jitted:
        function = jax.jit(function, out_shardings=out_shardings)
      with (
        _shardings.enter(pick(mesh, None)),
        jax.transfer_guard_device_to_host('disallow'),
      ):
        return function(*args)

    ours = values(example.ours, dtype)
    shardings = random_shardings(rng, mesh, ours)
    state = support.nested(jax.device_put(ours, shardings))
    with self.subTest(seed=seed, rule=repr(rules[0])):
      cast_to = other if is_float else None
      expected = self.exported(state, table, dtype=cast_to)
      theirs = random_shardings(rng, mesh, expected)
      to_stored = functools.partial(table.to_stored, dtype=cast_to)
      tensors = run(to_stored, theirs, state)
      assert_same_bits(tensors, expected)
      assert_sharded_as(tensors if jitted else {}, theirs)

      stored = jax.device_put(values(expected, other), theirs)
      if is_float and rng.random() < 0.4:
        shape = next(iter(expected.values())).shape
        block = tuple(rng.integers(1, 5, len(shape)).tolist()) or None
        grid = np.empty([-(-n // m) for n, m in zip(shape, block or ())])
        codes = {name: x for name, x in expected.items() if 'tied' not in name}
        scales = values({f's.{name}': grid for name in codes}, other)
        stored = jax.device_put(
          values(codes, pick('float8_e4m3fn', 'int8')),
          {name: theirs[name] for name in codes},
        ) | {name: x / 9 for name, x in scales.items()}
        options |= dict(scales='s.' + plain.stored, block=block)
        rule = Rule(plain.stored, plain.ours, plain.pattern, **options)
        table = WeightMap([rule])
      expected = self.restored(stored, state, table, cast=True)
      from_stored = functools.partial(table.from_stored, cast=True)
      result = run(from_stored, support.nested(shardings), stored, state)
      assert_same_bits(support.flat(result), support.flat(expected))
      assert_sharded_as(support.flat(result), shardings)

  def test_both_directions_equal_export_and_restore(self):
    for seed in range(10):
      self.check(seed)

  @parameterized.parameters(51, 80)
  def test_a_negative_zero_survives_a_cut_along_a_sharded_axis(self, seed):
    self.check(seed)

  @pytest.mark.slow
  def test_both_directions_equal_export_and_restore_for_many_seeds(self):
    for seed in range(10, 120):
      self.check(seed)

  @parameterized.named_parameters(
    ('no_pattern', ('h.{l}', 'w')),
    ('ellipsis_first', ('h.{l}', 'w', '... d -> d l ...')),
    ('ellipsis_last', ('h.{l}', 'w', 'd ... -> l ... d')),
    ('fused_words', ('{c:k,v}', 'w')),
    ('rename_only', ('h', 'w')),
  )
  def test_rules_without_named_axes_equal_export_and_restore(self, rule):
    table = WeightMap([rule])
    sharding = jax.NamedSharding(make_mesh(MESHES[1][1]), jax.P('x', 'y'))
    state = {'w': jax.device_put(weight_map_test.numbers(2, 4, 3), sharding)}
    tensors = jax.jit(table.to_stored)(state)
    assert_same_bits(tensors, self.exported(state, table))
    target = jax.tree.map(jnp.zeros_like, state)
    assert_same_bits(jax.jit(table.from_stored)(tensors, target), state)
    assert_same_bits(self.restored(tensors, target, table), state)

  @parameterized.named_parameters(*MESHES)
  def test_gradients_pass_through_in_both_directions(self, axis_types):
    table = WeightMap([Rule('{l}.kv', '{c:k,v}', 'o i -> l i o', concat=0)])
    mesh = make_mesh(axis_types)
    sharding = jax.NamedSharding(mesh, jax.P(None, 'x', 'y'))
    numbers = np.arange(1, 65, dtype=np.float32).reshape(2, 2, 4, 4)
    state = jax.device_put(dict(zip('kv', numbers)), sharding)

    def half_of_the_squares(tree):  # Its gradient is the tree itself.
      return sum((x**2).sum() for x in jax.tree.leaves(tree)) / 2

    with jax.set_mesh(mesh):
      tensors = table.to_stored(state)
      for move, tree in (
        (table.to_stored, state),
        (lambda x: table.from_stored(x, state), tensors),
      ):
        grad = jax.grad(lambda x, move=move: half_of_the_squares(move(x)))
        assert_same_bits(jax.jit(grad)(tree), tree)

  @parameterized.parameters('float32', 'bfloat16')
  def test_functions_round_as_numpy_does(self, dtype):
    x = jnp.asarray(np.random.default_rng(0).normal(size=4096), dtype)
    rules = [Rule(f'f{n}', 'w', save=f) for n, f in enumerate(FUNCTIONS)]
    table = WeightMap(rules)
    tensors = jax.jit(table.to_stored)({'w': x})
    assert_same_bits(tensors, self.exported({'w': x}, table))


class LlamaTest(Case):
  TABLE = WeightMap(
    [
      ('embed', 'target/embed'),
      ('lm_head', 'target/embed'),
      ('{l}.norm', 'target/norm', 'd -> l d'),
      Rule('{l}.qkv', 'target/{c:q,k,v}', '(n h) d -> l d n h', concat=0),
      ('{l}.o', 'target/o', 'd (n h) -> l n h d'),
      ('{l}.{c:gate,up}', 'target/up', 'f d -> l d c f'),
      ('{l}.down', 'target/down', 'd f -> l f d'),
    ],
    ignore='lm_head',
  )
  LEAVES = {
    'embed': ((32, 16), ('y', 'x')),
    'norm': ((2, 16), ('x',)),
    'q': ((2, 16, 8, 2), (None, 'x', 'y')),
    'k': ((2, 16, 4, 2), (None, 'x', 'y')),
    'v': ((2, 16, 4, 2), (None, 'x', 'y')),
    'o': ((2, 8, 2, 16), (None, 'y', None, 'x')),
    'up': ((2, 16, 2, 24), (None, 'x', None, 'y')),
    'down': ((2, 24, 16), (None, 'y', 'x')),
  }

  @parameterized.product(
    types=[types for _, types in MESHES[:2]], shape=[(2, 4), (1, 8)]
  )
  def test_sharded_state_moves_to_a_samplers_mesh_and_back(self, types, shape):
    mesh, sampler = make_mesh(types), make_mesh(types, shape)
    rng = np.random.default_rng(0)
    params = {
      name: jax.device_put(
        rng.normal(size=shape).astype('f'),
        jax.NamedSharding(mesh, jax.P(*axes)),
      )
      for name, (shape, axes) in self.LEAVES.items()
    }
    with jax.set_mesh(mesh):
      state = trainstate.TrainState.create(
        optimizers.adam(0.1),
        {'params': params},
        extras={'ema': extras.Ema.create(params)},
      )
    expected = self.exported(state, self.TABLE, dtype='bfloat16')
    back = self.restored(expected, state, self.TABLE, cast=True)
    rows = jax.NamedSharding(sampler, jax.P('y'))
    to_stored = functools.partial(self.TABLE.to_stored, dtype='bfloat16')
    from_stored = functools.partial(self.TABLE.from_stored, cast=True)
    shardings = jax.tree.map(lambda x: x.sharding, params)
    # On CPU, the transfer guard of older JAX misses reads of device arrays. So
    # also check that the functions can be traced, and have no host callback.
    for jaxpr in (
      jax.make_jaxpr(to_stored)(state),
      jax.make_jaxpr(from_stored)(expected, state),
    ):
      self.assertNotIn('callback', str(jaxpr))
    with jax.transfer_guard('disallow'):
      tensors = jax.jit(to_stored, out_shardings=rows)(state)
      eager = from_stored(tensors, state)
      jitted = jax.jit(
        lambda *args: from_stored(*args).params, out_shardings=shardings
      )(tensors, state)
      inherited = to_stored(state)
    for result in (tensors, inherited):
      assert_same_bits(result, expected)
    assert_sharded_as(tensors, dict.fromkeys(tensors, rows))
    self.assertLen(
      {str(x.index) for x in inherited['1.up'].addressable_shards}, 8
    )
    testing.assert_states_equal(eager, back)
    for result in (eager.params, jitted):
      assert_same_bits(result, back.params)
      assert_sharded_as(result, shardings)

  @parameterized.product(
    types=[types for _, types in MESHES], disjoint=[False, True]
  )
  def test_from_stored_moves_between_devices_without_the_host(
    self, types, disjoint
  ):
    ours = np.array(jax.devices()[:4])
    theirs = np.array(jax.devices()[4:]) if disjoint else ours[::-1]
    trainer, sampler = (
      jax.sharding.Mesh(x, ('x', 'y'), axis_types=types)
      for x in (ours.reshape(2, 2), theirs.reshape(1, 4))
    )
    data = weight_map_test.numbers(8, 4)
    tensors = {
      'a': jax.device_put(data, jax.NamedSharding(sampler, jax.P('y')))
    }
    wanted = jax.NamedSharding(trainer, jax.P('x', 'y'))
    state = {'w': jax.device_put(0 * data.T, wanted)}
    table = WeightMap([('a', 'w', 'o i -> i o')])
    with jax.transfer_guard_device_to_host('disallow'):
      result = table.from_stored(tensors, state)
    assert_same_bits(result, {'w': data.T})
    self.assertEqual(result['w'].sharding, wanted)

  def test_jit_does_not_gather_an_array_that_stays_sharded(self):
    table = WeightMap([('{l}', 'w', 'o i -> l i o')])
    for _, types in MESHES:
      mesh = make_mesh(types)
      ours = jax.NamedSharding(mesh, jax.P(None, 'x', 'y'))
      theirs = jax.NamedSharding(mesh, jax.P('y', 'x'))
      state = {'w': jax.ShapeDtypeStruct((2, 8, 8), 'f', sharding=ours)}
      tensor = jax.ShapeDtypeStruct((8, 8), 'f', sharding=theirs)
      for lowered in (
        jax.jit(table.to_stored, out_shardings=theirs).lower(state),
        jax.jit(table.from_stored, out_shardings=ours).lower(
          {'0': tensor, '1': tensor}, state
        ),
      ):
        self.assertNotRegex(lowered.compile().as_text(), 'all-(gather|to-all)')


class StateTest(Case):
  TABLE = WeightMap([('h.{l}', 'target/w', 'o i -> l i o')])

  def state(self, optimizer, dtype='float32'):
    w = jax.random.normal(jax.random.key(0), (2, 30, 40), dtype)
    state = trainstate.TrainState.create(optimizer, {'params': {'w': w}})
    for _ in range(3):
      state = state.apply_gradient({'w': jnp.sin(w)})
    return state

  def test_slots_follow_as_in_an_export_and_a_restore(self):
    free = optimizers.wrap_optax_optimizer(optax.contrib.schedule_free_sgd)(
      0.1, b1=0.7
    )
    master = optimizers.low_precision(optimizers.adam(0.1), master_weights=True)
    for state in (self.state(free), self.state(master, 'bfloat16')):
      tensors = jax.jit(self.TABLE.to_stored)(state)
      assert_same_bits(tensors, self.exported(state, self.TABLE))
      testing.assert_states_equal(
        jax.jit(self.TABLE.from_stored)(tensors, state),
        self.restored(tensors, state, self.TABLE),
      )

  @parameterized.named_parameters(*MESHES)
  def test_slots_derived_from_parameters_start_from_the_new_ones(self, types):
    negated = own_optimizers.pulled_to(lambda p: optax.tree.scale(-1.0, p))
    table, w = WeightMap([('w', 'target/w')]), np.arange(8, dtype='float32')
    with jax.set_mesh(make_mesh(types)):
      params = {'w': jax.device_put(np.ones_like(w), jax.P('y'))}
      state = trainstate.TrainState.create(
        optimizers.OptaxWrapper(negated), {'params': params}
      )
      for from_stored in (table.from_stored, jax.jit(table.from_stored)):
        new = from_stored({'w': jnp.array(w)}, state)
        np.testing.assert_array_equal(new.param_states['home']['w'], -w)
        self.assertEqual(
          jax.tree.map(jax.typeof, new), jax.tree.map(jax.typeof, state)
        )

  def test_weights_move_between_nnx_models_under_jit(self):
    table = WeightMap(
      [('w', 'target/kernel', 'o i -> i o'), ('b', 'target/bias')]
    )
    one, other = (
      trainstate.TrainState.create(None, nnx.Linear(2, 3, rngs=nnx.Rngs(n)))
      for n in (0, 1)
    )
    copy = jax.jit(lambda a, b: table.from_stored(table.to_stored(a), b))
    testing.assert_states_equal(copy(one, other), one)

  def test_prng_keys_and_names_with_slashes_round_trip(self):
    tree = {'keys': jax.random.split(jax.random.key(0), 2)}
    table = WeightMap([('a/key', 'keys')])
    tensors = table.to_stored(tree)
    assert_same_bits(tensors, support.flat(self.exported(tree, table)))
    for given in (tensors, support.nested(tensors)):
      result = table.from_stored(given, support.abstract(tree))
      self.assertTrue((result['keys'] == tree['keys']).all())

  def test_results_outlive_a_donated_state_and_compile_once(self):
    table = WeightMap([('a', 'w')])
    table.to_stored({'w': jnp.zeros(3)})
    tree = {'w': jnp.ones(3)}
    with self.assertNoLogs('jax', 'WARNING'), jax.log_compiles():
      tensors = table.to_stored(tree)
    tree['w'].delete()
    self.assertEqual(tensors['a'].tolist(), [1, 1, 1])
    with self.assertSays('`w`', 'donated', error=Error):
      table.to_stored(tree)

  def test_mismatches_raise_unless_an_option_allows_them(self):
    table, one = WeightMap([('a', 'w')]), jnp.ones(2)
    tree = {'w': jnp.zeros(2), 'lora': jnp.zeros(2)}
    with self.assertSays('No rule takes lora', error=Error):
      table.to_stored(tree)
    self.assertEqual(list(table.to_stored(tree, allow_unused='lora')), ['a'])
    tensors = {'a': one.astype('bfloat16'), 'b': one}
    options = dict(allow_missing='lora', allow_unused='b', cast=True)
    for left_out in options:
      rest = {k: v for k, v in options.items() if k != left_out}
      with self.assertSays(left_out, error=Error):
        table.from_stored(tensors, tree, **rest)
    result = table.from_stored(tensors, tree, **options)
    assert_same_bits(result, {'w': one, 'lora': tree['lora']})
    with self.assertSays('`lora`', 'abstract', error=Error):
      table.from_stored(tensors, support.abstract(tree), **options)

  def test_untraceable_function_or_float64_raises(self):
    table = WeightMap([Rule('a', 'w', save=lambda x: np.asarray(x) + 1)])
    with self.assertSays('function of the rule for `w`', error=Error):
      table.to_stored({'w': jnp.ones(2)})
    with self.assertSays('jax_enable_x64', error=Error):
      WeightMap([('a', 'w')]).to_stored({'w': np.ones(2, np.float64)})
