"""Tests how `restore_or_init` calls `make_state`, and when it starts afresh."""

import dataclasses
import pickle

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np

from tests import support
from trainstate import TrainState
from trainstate import checkpoints
from trainstate import optimizers
from trainstate import testing


@dataclasses.dataclass
class Config:
  depth: int


class MakeStateTest(support.TestCase):
  @parameterized.parameters(False, True)
  def test_is_called_once_and_gets_plain_arguments_unchanged(self, partitioned):
    calls = []

    def make_state(key, width, names, config, options):
      calls.append(None)
      shape = (config.depth, width, options['height'])
      value = jax.random.normal(key, shape) * options['scale']
      params = {name: value + i for i, name in enumerate(names)}
      return TrainState.create(optimizers.adam(0.1), {'params': params})

    def start(seed, names, **rules):
      calls.clear()
      result = checkpoints.restore_or_init(
        self.tmp,
        make_state,
        jax.random.key(seed),
        4,
        names,
        Config(2),
        {'height': np.int64(3), 'scale': jnp.float32(2)},
        partitioner=support.partitioner(2, 4) if partitioned else None,
        **rules,
      )
      self.assertLen(calls, 1)
      return result.state

    other, first = start(1, ('a', 'b')), start(0, ('a',))
    self.assertEqual(first.params['a'].shape, (2, 4, 3))
    checkpoints.save(self.tmp / 'checkpoint_0', first)
    testing.assert_states_equal(start(1, ('a',)), first)
    grown = start(1, ('a', 'b'), allow_missing='target/b')
    np.testing.assert_array_equal(grown.params['a'], first.params['a'])
    np.testing.assert_allclose(grown.params['b'], other.params['b'], atol=1e-6)

  def test_missing_checkpoint_inside_make_state_raises(self):
    checkpoints.save(self.tmp / 'run/checkpoint_1', {'w': 1})
    with self.assertSays('base does not exist'):
      checkpoints.restore_or_init(
        self.tmp / 'run', checkpoints.load, self.tmp / 'base'
      )


class DataFilesTest(support.TestCase):
  def write(self, name, content):
    with open(self.tmp / name, 'wb') as file:
      if name.endswith('.npy'):
        np.save(file, content)
      elif name.endswith('.npz'):
        np.savez_compressed(file, **content)
      else:
        pickle.dump(content, file)

  def start(self):
    return checkpoints.restore_or_init(self.tmp, lambda: {'w': jnp.ones(2)})

  def test_data_files_in_the_folder_do_not_stop_a_fresh_start(self):
    noise = np.random.default_rng(0).random(40_000)
    self.write('labels.npy', np.arange(10))
    self.write('embeddings.npy', noise)
    self.write('mnist.npz', {'images': noise, 'labels': np.arange(10)})
    self.write('cifar10.npz', {'x_train': noise, 'y_train': noise})
    self.write('spiral.npz', {'X': noise, 'y': noise})
    self.write('scaler.pkl', {'mean': 0.5, 'std': 2.0})
    self.write('digits.pkl', {'images': noise})
    with self.assertNoWarnings():
      self.assertFalse(self.start().restored)

  @parameterized.parameters(
    ('ViT-B_16.npz', {'head/kernel': np.ones(2), 'input': np.ones(2)}),
    ('mlp.npz', {'W1': np.ones(2), 'mean': np.ones(2)}),
    ('mlp.npz', {'arr_0': np.ones(2)}),
    ('mlp.pkl', [(np.ones(2), np.ones(2))]),
    ('best.pkl', {'a': 1.0}),
    ('model.npy', np.ones(2)),
    ('dense_kernel.npy', np.ones(2)),
    ('0.npy', np.ones(2)),
  )
  def test_file_that_may_be_a_model_stops_a_fresh_start(self, name, content):
    self.write(name, content)
    with self.assertSays(name, error=checkpoints.CheckpointError):
      self.start()
