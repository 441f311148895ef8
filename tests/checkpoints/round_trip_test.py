"""Tests that any tree comes back from a save and a restore unchanged."""

import collections
from collections.abc import Mapping
import dataclasses
import json
import random
from typing import Any

from absl.testing import parameterized
from flax import core
from flax import serialization
from flax import struct
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from tests import stores
from tests import support
from trainstate import checkpoints
from trainstate import testing

Pair = collections.namedtuple('Pair', 'left right')
KEYS = [
  'a',
  'b',
  'a.b',
  'a/b',
  'a%2Fb',
  '0',
  '1',
  '',
  '..',
  'größe',
  '层',
  'target',
  'params',
  '%packed',
  '_METADATA',
  'k' * 300,
]
DTYPES = [
  'float32',
  'bfloat16',
  'float16',
  'float8_e4m3fn',
  'float8_e5m2',
  'int4',
  'uint4',
  'int8',
  'int32',
  'bool',
  'complex64',
]


@struct.dataclass
class Struct:
  left: Any
  right: Any
  static: str = struct.field(pytree_node=False, default='')


@dataclasses.dataclass
class Plain:
  stored: Any
  local: Any = dataclasses.field(metadata={'serialize': False})


class Graph:
  """A class that Flax can serialise but is no pytree. Its name is not saved."""

  def __init__(self, name, nodes, edges):
    self.name, self.nodes, self.edges = name, nodes, edges


serialization.register_serialization_state(
  Graph,
  lambda graph: {
    'nodes': graph.nodes,
    'edges': serialization.to_state_dict(graph.edges),
  },
  lambda graph, state: Graph(
    graph.name,
    state['nodes'],
    serialization.from_state_dict(graph.edges, state['edges']),
  ),
)


@jax.tree_util.register_pytree_node_class
class Table(Mapping):
  def __init__(self, items):
    self._items = dict(items)

  def __getitem__(self, key):
    return self._items[key]

  def __iter__(self):
    return iter(self._items)

  def __len__(self):
    return len(self._items)

  def tree_flatten(self):
    return list(self.values()), tuple(self)

  @classmethod
  def tree_unflatten(cls, keys, values):
    return cls(zip(keys, values))


def random_leaf(rng):
  shape = rng.choice([(), (0,), (3,), (2, 0), (4, 5), (300, 300)])
  numbers = np.random.default_rng(rng.getrandbits(32)).uniform(0, 7, shape)
  return rng.choice(
    [
      lambda: jnp.asarray(np.asarray(numbers).astype(rng.choice(DTYPES))),
      lambda: np.asarray(numbers).astype(rng.choice(DTYPES)),
      lambda: np.asarray(numbers * 2**50).astype(
        rng.choice(['int64', 'uint64', 'float64'])
      ),
      lambda: np.asarray(numbers).T,
      lambda: rng.choice([np.float64(0.1), np.int8(-3), np.True_]),
      lambda: jax.random.split(
        jax.random.key(
          rng.getrandbits(8), impl=rng.choice(['threefry2x32', 'rbg'])
        )
      ),
      lambda: rng.choice(
        [None, True, 2**70, -1, 0.1, float('nan'), 1j, 'é\0\n', '', b'\xff']
      ),
    ]
  )()


def random_tree(rng, depth=0):
  if depth == 3 or rng.random() < 0.1 * (1 + 2 * depth):
    return random_leaf(rng)
  children = [
    random_tree(rng, depth + 1) for _ in range(rng.choice([0, 2, 2, 4]))
  ]
  named = dict(zip(rng.sample(KEYS, 4), children))
  options = [
    named,
    core.FrozenDict(named),
    dict(zip([7, -1, 0, 10], children)),
    children,
    tuple(children),
  ]
  if children:
    options += [Pair(*children[:2]), Struct(*children[:2]), Table(named)]
  return rng.choice(options)


def blank(x):
  """Returns a leaf of the same type and shape, but without the value."""
  if isinstance(x, jax.Array):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)
  return np.zeros_like(x) if isinstance(x, np.ndarray) else type(x)()


@stores.everywhere
class RoundTripTest(stores.TestCase):
  def round_trip(self, tree, target):
    checkpoints.save(self.root / 'c', tree, overwrite=True)
    return checkpoints.restore(self.root / 'c', target).state

  @parameterized.parameters(range(6))
  def test_random_trees_round_trip(self, seed):
    rng = random.Random(seed)
    for _ in range(15 if self.store == 'local' else 3):
      tree = random_tree(rng)
      result = self.round_trip(tree, jax.tree.map(blank, tree))
      testing.assert_states_equal(result, tree)
      self.assertEqual(jax.tree.map(type, result), jax.tree.map(type, tree))

  def test_keys_that_orbax_would_merge_stay_distinct(self):
    tree = {
      'a.b': np.ones(2),
      'a/b': np.full(2, 3.0),
      'a': {'b': np.full(2, 7.0)},
    }
    checkpoints.save(self.root / 'c', tree)
    testing.assert_states_equal(checkpoints.load(self.root / 'c'), tree)
    self.assertCountEqual(
      checkpoints.inspect(self.root / 'c').leaves, ['a.b', 'a%2Fb', 'a/b']
    )

  def test_registered_handler_gets_the_target(self):
    graph = Graph('saved', np.arange(3), [np.ones(1), (2, 3)])
    target = Graph('target', np.zeros(3, int), [np.zeros(1), (0, 0)])
    result = self.round_trip([Struct(graph, None)], [Struct(target, None)])[
      0
    ].left
    self.assertEqual(result.name, 'target')
    testing.assert_states_equal(
      [result.nodes, result.edges], [graph.nodes, graph.edges]
    )

  def test_static_and_unserialized_fields_keep_the_target_value(self):
    result = self.round_trip(
      Struct(Plain(1, open), 2, 'old'), Struct(Plain(0, 'mine'), 0, 'new')
    )
    self.assertEqual(result, Struct(Plain(1, 'mine'), 2, 'new'))

  @parameterized.product(
    shape=[(), (8, 4)], place=['anywhere', 'device', 'pinned_host']
  )
  def test_weakly_typed_arrays_stay_weakly_typed(self, shape, place):
    tree = [jnp.full(shape, 1.5), jnp.full(shape, 1.5, jnp.float32)]
    if place != 'anywhere':
      spec = jax.P(*('data', 'model')[: len(shape)])
      mesh = support.partitioner(2, 4).mesh
      tree = jax.device_put(
        tree, jax.NamedSharding(mesh, spec, memory_kind=place)
      )
    result = self.round_trip(tree, tree)
    self.assertEqual([x.weak_type for x in result], [True, False])
    self.assertEqual(result[0].sharding, tree[0].sharding)
    self.assertEqual(result[0].committed, tree[0].committed)
    if place != 'pinned_host':
      halve = jax.jit(lambda x: x * jnp.bfloat16(0.5))
      self.assertEqual(halve(result[0]).dtype, jnp.bfloat16)
      self.assertEqual(halve(result[1]).dtype, jnp.float32)
      jax.jit(lambda x: x + 1, donate_argnums=0)(result[0])
      self.assertTrue(result[0].is_deleted())
    else:
      np.testing.assert_array_equal(result[0], tree[0])

  @parameterized.parameters(
    (lambda: {'a': [0, object()]}, '`a/1` is a object'),
    (lambda: {'a': {1, 2}}, '`a` is a set'),
    (lambda: {'a': np.array(['x'])}, '`a` is a ndarray of <U1'),
    (lambda: {'a': {1.5: 0}}, 'The key 1.5 in `a`'),
    (lambda: {1: 0, '1': 0}, 'Two keys share the path `1`'),
    (lambda: {'a': jax.ShapeDtypeStruct((), int)}, '`a` is abstract'),
    (lambda: json.loads('[' * 200 + ']' * 200), 'nested more than 100 deep'),
  )
  def test_save_raises_for_unsupported_leaves_and_keys(
    self, make_tree, message
  ):
    with self.assertSays(message, error=checkpoints.CheckpointError):
      checkpoints.save(self.root / 'c', make_tree())
    self.assertEmpty(self.names(self.root))

  def test_inspect_returns_metadata_and_leaf_descriptions(self):
    state = support.stepped(support.make_state())
    checkpoints.save(
      self.root / 'c', state, metadata={'cost': np.float32(1.5), 'é': (1, None)}
    )
    info = checkpoints.inspect(self.root / 'c')
    self.assertEqual(
      (info.format, info.step, info.optimizer), ('trainstate', 1, 'adam')
    )
    self.assertEqual(info.metadata, {'cost': 1.5, 'é': [1, None]})
    leaf = info.leaves['state/param_states/0/mu/mlp/kernel']
    self.assertEqual(
      (leaf.shape, leaf.dtype, leaf.axes),
      ((8, 24), np.float32, ('embed', 'mlp')),
    )
    with self.assertSays('`metadata/when`', 'is not JSON'):
      checkpoints.save(self.root / 'd', state, metadata={'when': object()})

  def test_save_over_a_checkpoint_needs_overwrite(self):
    first, second = ({'a': np.full(2, value)} for value in (1, 2))
    checkpoints.save(self.root / 'c', first)
    with self.assertSays('overwrite=True'):
      checkpoints.save(self.root / 'c', second)
    testing.assert_states_equal(self.round_trip(second, first), second)
    self.assertLen(self.names(self.root / 'c'), 2)

  @parameterized.parameters((1, 1), (8, 1), (1, 8), (2, 2))
  def test_state_restores_onto_another_mesh(self, data, model):
    specs = {'big': ((512, 256), ('embed', 'mlp')), **support.SPECS}
    state = support.stepped(support.make_state(specs=specs))
    first = support.partitioner(2, 4, shard_optimizer_state=True)
    checkpoints.save(
      self.root / 'c', jax.device_put(state, first.get_shardings(state))
    )
    target = support.partitioner(data, model).abstract_init(lambda: state)
    result = checkpoints.restore(self.root / 'c', target).state
    testing.assert_states_equal(result, state)
    self.assertEqual(
      *(jax.tree.map(lambda x: x.sharding, t) for t in (result, target))
    )
    testing.assert_states_equal(checkpoints.load(self.root / 'c'), state)

  def test_restored_buffers_can_be_donated(self):
    state = support.partitioner(1, 1).init(
      lambda: support.make_state(specs={'big': ((512, 1024), ('embed', 'mlp'))})
    )
    result = self.round_trip(state, state).params['big']
    address = result.unsafe_buffer_pointer()
    self.assertEqual(
      jax.jit(jnp.negative, donate_argnums=0)(result).unsafe_buffer_pointer(),
      address,
    )

  def test_stock_orbax_reads_the_parameters(self):
    specs = {'big': ((512, 256), ('embed', 'mlp')), **support.SPECS}
    state = support.partitioner(2, 4).init(
      lambda: support.make_state(specs=specs)
    )
    checkpoints.save(self.root / 'c', state)
    name = json.loads(stores.read(self.root / 'c/manifest.json'))['data']
    # Orbax cannot be pointed at a local S3, so it reads a copy.
    data = stores.copy(self.root / 'c' / name, self.tmp / name)
    testing.assert_states_equal(
      ocp.PyTreeCheckpointer().restore(data)['target'], state.params
    )
    testing.assert_states_equal(
      ocp.StandardCheckpointer().restore(data)['target'], state.params
    )
