"""Masks and labels that are made from an `nnx.State` work as they do in NNX."""

from absl.testing import parameterized
from flax import nnx
import jax
import jax.numpy as jnp
import optax

from tests import support
from trainstate import TrainState
from trainstate import checkpoints
from trainstate import optimizers
from trainstate import testing

wrap = optimizers.OptaxWrapper


def make_model():
  """Returns a model whose paths have integers, and whose kernels have axes."""
  options = dict(
    bias_init=nnx.initializers.ones,
    kernel_metadata={'out_sharding': ('embed', 'mlp')},
    rngs=nnx.Rngs(0),
  )
  with nnx.use_eager_sharding(False):
    return nnx.Sequential(*(nnx.Linear(2, 2, **options) for _ in range(2)))


def params():
  return nnx.state(make_model(), nnx.Param)


def by_path(tree):
  return nnx.map_state(lambda path, _: path[-1] == 'kernel', tree)


def by_rank(tree):
  """Returns a mask that keeps the variables, with their metadata."""
  return jax.tree.map(lambda x: x.ndim > 1, tree)


def adamw(mask):
  return optax.adamw(0.1, weight_decay=1.0, mask=mask)


def partition(labels):
  return optax.partition({True: optax.adam(0.1), False: optax.sgd(1)}, labels)


TRANSFORMATIONS = {
  'by_path': lambda: adamw(by_path(params())),
  'by_rank': lambda: adamw(by_rank(params())),
  'function': lambda: adamw(by_path),
  'masked': lambda: optax.masked(optax.adam(0.1), by_rank(params())),
  'labels': lambda: partition(by_rank(params())),
  'accumulated': lambda: optax.MultiSteps(partition(by_path(params())), 2),
}


def gradients():
  return jax.tree.map(jnp.sin, params())


class NnxMaskTest(support.TestCase):
  def assertTrainsLike(self, tx, state, **options):
    expected = params()
    slots = tx.init(expected)
    step = jax.jit(lambda state, grads: state.apply_gradient(grads, **options))
    for _ in range(2):
      updates, slots = tx.update(gradients(), slots, expected)
      expected = optax.apply_updates(expected, updates)
      state = step(state, gradients())
    expected = nnx.to_pure_dict(expected)
    testing.assert_states_equal(state.params, expected, atol=1e-5)

  @parameterized.parameters(*TRANSFORMATIONS)
  def test_steps_match_optax_on_the_nnx_state(self, name):
    tx = TRANSFORMATIONS[name]()
    self.assertTrainsLike(tx, TrainState.create(wrap(tx), make_model()))

  def test_mask_works_if_each_step_gives_the_rate(self):
    mask = by_rank(params())
    optimizer = optimizers.adamw(weight_decay=1.0, mask=mask)
    state = TrainState.create(optimizer, nnx.state(make_model()))
    self.assertTrainsLike(adamw(mask), state, learning_rate=0.1)

  def test_mask_works_in_a_member_inside_low_precision(self):
    tx = TRANSFORMATIONS['labels']()
    members = optimizers.MultiOptimizer([('.*', wrap(tx))])
    optimizer = optimizers.low_precision(members, slots='int8')
    self.assertTrainsLike(tx, TrainState.create(optimizer, make_model()))

  def test_slots_are_sharded_and_stored_as_with_a_plain_mask(self):
    def make(labels):
      return TrainState.create(wrap(partition(labels)), make_model())

    labels = by_rank(params())
    plain = support.stepped(make(nnx.to_pure_dict(labels)))
    checkpoints.save(self.tmp, plain)
    state = checkpoints.restore_or_init(
      self.tmp, lambda: make(labels), partitioner=support.partitioner(1, 2)
    ).state
    testing.assert_states_equal(state, plain)
    mu = state.param_states.inner_states[True].inner_state[0].mu
    self.assertEqual(mu['layers'][1]['kernel'].sharding.spec[1], 'model')

  def test_mask_of_another_model_raises(self):
    other = nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    with self.assertRaises(ValueError):
      TrainState.create(wrap(adamw(by_path(other))), make_model())
