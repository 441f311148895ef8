"""Tests restoring states whose parts are unusual, or look like states."""

from typing import Any

from absl.testing import parameterized
from flax import core
from flax import serialization
from flax import struct
import jax
import jax.numpy as jnp
import numpy as np

from tests import support
import trainstate
from trainstate import checkpoints
from trainstate import optimizers
from trainstate import testing
from trainstate import utils

create = trainstate.TrainState.create


class Cached(trainstate.FlaxOptimTrainState, kw_only=True):
  cache: Any = struct.field(metadata={'serialize': False})


@jax.tree_util.register_pytree_node_class
class Eager:
  """A pytree whose serialization handler fails on abstract arrays."""

  def __init__(self, value):
    self.value = value

  def tree_flatten(self):
    return [self.value], None

  @classmethod
  def tree_unflatten(cls, _, children):
    return cls(*children)


serialization.register_serialization_state(
  Eager,
  lambda x: {'v': np.asarray(x.value)},
  lambda _, state: Eager(state['v']),
)


def params(value):
  return {'w': jnp.full(2, float(value))}


class NestingTest(support.TestCase):
  def restore(self, saved, target, **options):
    checkpoints.save(self.tmp, saved, overwrite=True)
    return checkpoints.restore(self.tmp, target, **options).state

  def test_params_only_ignores_state_lookalikes_inside_a_state(self):
    def make(n):
      lookalike = {'params': params(n), 'step': jnp.int32(n), 'b': jnp.int32(n)}
      return create(
        optimizers.sgd(0.1),
        {'params': {'cell': lookalike}},
        extras={'x': lookalike},
      )

    result = self.restore(make(1), make(0), params_only=True)
    testing.assert_states_equal(result, make(0).replace_params(make(1).params))

  def test_batch_stats_at_any_depth_belong_to_the_model(self):
    def make(n, step):
      return {
        'step': step,
        'params': params(n),
        'model': {'batch_stats': params(n)},
      }

    testing.assert_states_equal(
      self.restore(make(1, 5), make(0, 0), params_only=True), make(1, 0)
    )

  @parameterized.product(
    optimizer=(None, optimizers.sgd(0.1)), nothing=(None, {}, core.FrozenDict())
  )
  def test_empty_value_in_an_extra_is_filled_from_the_checkpoint(
    self, optimizer, nothing
  ):
    def make(value):
      return create(
        optimizer,
        {'params': params(0)},
        extras={'ema': {'mean': value, 'n': 1}},
      )

    testing.assert_states_equal(
      self.restore(make(params(3)), make(nothing)), make(params(3))
    )

  def test_extras_marked_unused_are_not_read(self):
    state = support.make_state().replace_extras(a=1)
    self.assertIs(
      self.restore(state, state.replace(extras=trainstate.UNUSED)).extras,
      trainstate.UNUSED,
    )

  def test_frozen_dict_inside_a_dict_round_trips(self):
    testing.assert_round_trips(
      create(None, {'params': {'a': core.freeze(params(1))}})
    )

  def test_optimizer_with_only_init_state_round_trips(self):
    class Bare(optimizers.OptimizerDef):
      def __init__(self):
        pass

      def init_state(self, params):
        return optimizers.OptimizerState(0, params)

    testing.assert_round_trips(support.make_state(Bare()))

  def test_restore_or_init_works_if_a_handler_needs_real_values(self):
    checkpoints.save(self.tmp, Eager(jnp.ones(2)))
    result = checkpoints.restore_or_init(self.tmp, lambda: Eager(jnp.zeros(2)))
    self.assertEqual(result.state.value.tolist(), [1, 1])

  def test_checkpointer_fills_missing_leaves_from_fallback_state(self):
    saved = Cached.create(
      optimizers.sgd(0.1), {'params': params(1)}, cache=jnp.ones(1)
    )
    target = saved.replace_extras(n=0, counts=jnp.zeros(2, int))
    checkpointer = checkpoints.Checkpointer(
      target, support.partitioner(2, 2), self.tmp
    )
    checkpointer.save(saved)
    result = checkpointer.restore(
      fallback_state={'extras': {'n': 7, 'counts': np.ones(2)}}
    )
    testing.assert_states_equal(
      result.extras, {'n': 7, 'counts': jnp.ones(2, int)}
    )
    self.assertIs(result.cache, saved.cache)
    with self.assertSays('`extras/counts`', 'do not fit in int32'):
      checkpointer.restore(
        fallback_state={'extras': {'n': 7, 'counts': np.full(2, 1.7)}}
      )

  def test_checkpointer_subclass_with_t5x_signature_restores(self):
    class Mine(checkpoints.Checkpointer):
      def restore(self, path, state_transformation_fns):
        return super().restore(None, path, state_transformation_fns)

    checkpoints.save(
      self.tmp,
      create(None, {'params': {'old': jnp.ones(2), 'surplus': jnp.ones(1)}}),
    )
    config = utils.RestoreCheckpointConfig(
      self.tmp,
      'specific',
      [('target/w', 'target/old')],
      False,
      checkpointer_cls=Mine,
    )
    initializer = utils.TrainStateInitializer(
      None, lambda **_: {'params': params(0)}, {}, support.partitioner(2, 2)
    )
    testing.assert_states_equal(
      initializer.from_checkpoint([config]).params, params(1)
    )
