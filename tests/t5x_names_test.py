"""Checks the code against the list of T5X's public names, and tests helpers."""

import asyncio
import importlib
import inspect
import re

from absl.testing import parameterized
from flax import linen as nn
from flax import serialization
import jax
from jax.experimental import pjit
import numpy as np
from orbax.checkpoint import type_handlers
import pytest
import tensorstore as ts

from tests import hosts
from tests import support
from trainstate import adafactor
from trainstate import checkpoint_utils
from trainstate import checkpoints
from trainstate import optimizers
from trainstate import partitioning
from trainstate import utils

LINES = (support.DATA / 't5x_public_names.txt').read_text().splitlines()
# They belong to TensorFlow, SeqIO or evaluation, or to jestimator.
LEFT_OUT = {
  'checkpoints.Dataset',
  'optimizers.amos',
  'utils.DatasetConfig',
  'utils.EvaluatorConstructor',
  'utils.GetDatasetCallable',
  'utils.GetEvalDatasetCallable',
  'utils.InferFnCallable',
  'utils.InferStepCallable',
  'utils.InferStepWithRngCallable',
  'utils.InferStepWithoutRngCallable',
  'utils.TensorBoardLogger',
  'utils.get_dataset',
  'utils.get_dataset_inner',
  'utils.get_infer_fn',
  'utils.get_training_eval_datasets',
  'utils.get_vocabulary',
  'utils.get_zeros_batch_like_dataset',
  'utils.round_vocab_size_to_multiple',
  'utils.verify_matching_vocabs',
}


def look_up(name):
  module, *rest = name.split('.')
  found = importlib.import_module(f'trainstate.{module}')
  for part in rest:
    found = getattr(found, part)
  return found


class ListTest(support.TestCase):
  def assertTakes(self, function, arguments):
    """Checks each way in which T5X's signature lets a function be called."""
    signature = inspect.signature(function)
    own = [x for x in signature.parameters.values() if x.name != 'self']
    bind = signature.replace(parameters=own).bind
    positional, _, keywords = arguments.partition('*, ')
    words = re.findall(r'(?<![*\w])\w+=?', positional)
    names = [word.rstrip('=') for word in words]
    words += re.findall(r'\w+=?', keywords)
    bind(**{word.rstrip('='): 0 for word in words})
    bind(**{word: 0 for word in words if not word.endswith('=')})
    bound = bind(*names, **dict.fromkeys(re.findall(r'\w+', keywords)))
    if function is not partitioning.PjittedFnWithContext:  # It has two forms.
      for name in set(names) & signature.parameters.keys():
        self.assertEqual(bound.arguments[name], name)
    kinds = {x.kind for x in own}
    if re.search(r'(?<!\*)\*\w', arguments):
      self.assertIn(inspect.Parameter.VAR_POSITIONAL, kinds)
    if '**' in arguments:
      self.assertIn(inspect.Parameter.VAR_KEYWORD, kinds)

  def test_each_name_takes_t5x_arguments_or_is_left_out(self):
    multi = optimizers.MultiOptimizer([('.*', adafactor.Adafactor())])
    self.assertLen(LINES, 288)
    for line in LINES:
      name, called, arguments = line.removesuffix(')').partition('(')
      with self.subTest(name):
        if name in LEFT_OUT:
          says = f'leaves out `t5x.{name}`', 'se '  # "Use" or "use".
          with self.assertSays(*says, error=AttributeError):
            look_up(name)
          with self.assertSays(*says, error=ImportError):
            exec('from trainstate.{} import {}'.format(*name.split('.')), {})
          continue
        found = look_up(name)
        if name == 'optimizers.MultiOptimizer.set_param_axes':
          found = multi.set_param_axes  # Only there if a member has it.
        if called:
          self.assertTakes(found, arguments)


class LoopTest(support.TestCase):
  @parameterized.parameters(
    (0, [10, 20, 30], 0, 0, 0),
    (0, [10, 20, 30], 0, 20, 1),
    (0, [10, 20, 30], 20, 20, 2),
    (2, [10, 20, 30], 0, 0, 2),
    (0, [10, 20, 30], 0, 31, 2),
    (4, [], 0, 0, 4),
    (4, None, 0, 0, 4),
  )
  def test_find_first_checkpoint_step_skips_past_steps(
    self, index, steps, first, host, found
  ):
    self.assertEqual(
      utils.find_first_checkpoint_step(index, steps, first, host), found
    )

  @parameterized.named_parameters(
    ('in_reach', 0, [25, 27], 100, (5, True)),
    ('from_the_index', 1, [25, 27], 100, (7, True)),
    ('at_the_end', 0, [30], 100, (10, True)),
    ('out_of_reach', 0, [31], 100, (10, False)),
    ('after_the_epoch', 0, [27], 26, (10, False)),
    ('periodic', 0, [24, 27], 100, (7, True)),
    ('first_step', 0, [20, 23], 100, (3, True)),
    ('no_steps', 0, None, 100, (10, False)),
  )
  def test_find_next_checkpoint_step_stops_at_a_listed_step(
    self, index, steps, end, found
  ):
    self.assertEqual(
      utils.find_next_checkpoint_step(index, 10, False, 20, steps, end, 4, 20),
      found,
    )

  def test_run_main_exits_with_the_result(self):
    program = """
      from absl import flags
      from trainstate import utils
      utils.set_hardware_rng_ops()
      key = utils.import_module('jax.random').PRNGKey(0)
      utils.run_main(lambda args: len(args) + key.size, flags.FLAGS)
    """
    support.finish(support.start_script(program, 'a', 'b'), status=3 + 4)


class PartitioningTest(support.TestCase):
  def test_a_jitted_function_runs_under_the_mesh_and_the_rules(self):
    mesh, rules = support.partitioner(2, 4).mesh, [('mlp', 'model')]

    def scale(x, *, by):
      spec = nn.logical_to_mesh_axes(('mlp',))
      return partitioning.with_sharding_constraint(by * x, spec)

    for wrapped in (
      partitioning.PjittedFnWithContext(jax.jit(scale), mesh, rules),
      partitioning.PjittedFnWithContext(
        pjitted_fn=jax.jit(scale), partition_mesh=mesh, logical_axis_rules=rules
      ),
    ):
      x = np.ones(8)
      compiled = wrapped.lower(x, by=2).compile()
      for result in (wrapped(x, by=2), compiled(x, by=2)):
        self.assertEqual(result.sum(), 16)
        self.assertEqual(result.sharding.shard_shape((8,)), (2,))
    with self.assertSays('and a mesh', error=TypeError):
      partitioning.PjittedFnWithContext(jax.jit(scale))

  def test_a_function_from_pjit_sees_the_mesh(self):
    double = pjit.pjit(lambda x: 2 * x, jax.P('data'), jax.P('model'))
    mesh = support.partitioner(2, 4).mesh
    result = partitioning.PjittedFnWithContext(double, mesh)(np.ones(8))
    self.assertEqual(result.sharding.shard_shape((8,)), (2,))

  def test_a_partitioned_function_refuses_keywords(self):
    double = support.partitioner(1, 1).partition(
      lambda x, by=2: by * x, None, None
    )
    self.assertEqual(double(1), 2)
    with self.assertSays("['by']", error=TypeError):
      double(1, by=3)

  def test_use_shardy_partitioner_follows_the_jax_setting(self):
    self.assertIs(support.partitioner(1, 1).use_shardy_partitioner, True)

  def test_a_spec_of_none_is_replicated(self):
    x, mesh = np.arange(8.0), support.partitioner(2, 4).mesh
    result = partitioning.host_local_array_to_global_array(
      {'a': x, 'b': [x]}, mesh, {'a': jax.P('data'), 'b': None}
    )
    self.assertEqual(result['a'].sharding.shard_shape((8,)), (4,))
    self.assertTrue(result['b'][0].is_fully_replicated)

  @pytest.mark.slow
  def test_batches_of_two_hosts_form_one_global_array(self):
    with hosts.Job(2) as job:
      self.assertEqual(job.call(joins_a_batch), [[8, 4.0, 4]] * 2)


def joins_a_batch(index):
  partitioner = support.partitioner(2, 1)
  batch, shared = partitioning.host_local_array_to_global_array(
    (np.full(4, index, np.float32), np.ones(4)),
    partitioner.mesh,
    (partitioner.data_partition_spec, None),
  )
  return [len(batch), float(batch.sum()), len(shared)]


class LowLevelTest(support.TestCase):
  def test_lazy_array_takes_a_function_or_a_coroutine(self):
    async def read():
      return np.ones(2)

    for lazy in (
      checkpoints.LazyAwaitableArray([2], 'float64', read),
      checkpoints.LazyThreadPoolArray((2,), np.float64, lambda: np.ones(2)),
    ):
      self.assertIsInstance(lazy, checkpoints.LazyArray)
      self.assertEqual((lazy.shape, lazy.dtype.name), ((2,), 'float64'))
      self.assertEqual(lazy.get().tolist(), [1, 1])
      self.assertEqual(asyncio.run(lazy.astype('i4').get_async()).dtype, 'i4')

  def test_tensorstore_specs_are_serialised_and_described(self):
    spec = ts.Spec(
      {'driver': 'zarr', 'kvstore': 'memory://', 'metadata': {'shape': [2, 3]}}
    )
    checkpoints.register_ts_spec_for_serialization()
    stored = serialization.to_state_dict({'w': spec})
    self.assertEqual(stored, {'w': spec.to_json()})
    self.assertEqual(
      serialization.from_state_dict({'w': spec}, stored)['w'], spec
    )
    self.assertEqual(checkpoints.fake_param_info(spec).shape, (2, 3))
    self.assertIsNone(checkpoints.fake_param_info(np.ones(2)).ts_spec)
    self.assertIsNone(checkpoints.fake_param_info(None))

  def test_orbax_reads_with_the_restore_parameters(self):
    run = support.reference() / 'checkpoints/t5x_orbax_ocdbt'
    tree = {'target': checkpoints.load(run)['target']}
    infos, arguments = checkpoint_utils.get_restore_parameters(
      run / 'checkpoint_3/state', tree
    )
    read = type_handlers.NumpyHandler().deserialize(
      jax.tree.leaves(infos), jax.tree.leaves(arguments)
    )
    for x, y in zip(asyncio.run(read), jax.tree.leaves(tree), strict=True):
      np.testing.assert_array_equal(x, y)
