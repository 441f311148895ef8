"""Calls the API in the same order as T5X's `train.py` and prompt-tuning.

T5X itself is not run here. `train` makes the calls that its script makes.
"""

import dataclasses
import functools
import pickle
from unittest import mock
import warnings

from absl.testing import parameterized
from flax import core
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests import hosts
from tests import stores
from tests import support
from trainstate import checkpoint_utils
from trainstate import checkpoints
from trainstate import optimizers
from trainstate import state_utils
from trainstate import testing
from trainstate import utils
from trainstate.checkpoints import _storage
from trainstate.checkpoints._restore import _read
from trainstate.checkpoints._run import _saver
from trainstate.checkpoints._storage import _local

Error = checkpoints.CheckpointError
Restore, Save = utils.RestoreCheckpointConfig, utils.SaveCheckpointConfig
RENAME = [('target/new', 'target/body')]
RNG = np.array([0, 1], np.uint32)


def initializer(*names, optimizer=None, mesh=(1, 2), size=4):
  def init_fn(rng, input_shapes, input_types):
    return support.variables(dict.fromkeys(names, ((size,), ('mlp',))))

  return utils.TrainStateInitializer(
    optimizer or optimizers.adam(0.1), init_fn, {}, support.partitioner(*mesh)
  )


def checkpointer(init, folder='', cls=checkpoints.Checkpointer, **options):
  shape = init.global_train_state_shape
  return cls(shape, init._partitioner, folder, **options)


def manager_of(init, **options):
  return utils.create_orbax_checkpoint_manager(
    train_state=init.global_train_state_shape,
    partitioner=init._partitioner,
    **options,
  )


def at(state, step):
  return state.replace_step(jnp.int32(step))


class Counter:
  def __init__(self):
    self.count = 0

  def get_state(self):
    return self.count

  def set_state(self, count):
    self.count = count


def train(init, config, model_dir, total, use_orbax, data=None):
  """Resumes, or else starts from `config.restore`, or else from scratch."""
  save, start = config.save, config.restore
  resume = Restore(
    model_dir,
    mode='latest',
    dtype=save.dtype,
    checkpointer_cls=save.checkpointer_cls,
    restore_dataset=save.save_dataset,
    state_transformation_fns=[
      functools.partial(fn, is_resuming=True)
      for fn in (start.state_transformation_fns if start else ())
    ],
  )
  found, paths = utils.get_first_valid_restore_config_and_paths(
    [resume, start] if start else [resume]
  )
  state, manager = utils.create_checkpoint_manager_and_restore(
    init,
    init._partitioner,
    found,
    paths[0] if paths else None,
    RNG,
    save,
    model_dir,
    data,
    use_orbax=use_orbax,
  )
  state = state or init.from_scratch(RNG)
  utils.log_model_info(f'{model_dir}/model-info.txt', state, init._partitioner)
  first = int(utils.get_local_data(state.step))
  utils.multihost_assert_equal(first, 'The hosts are at different steps.')
  manager.save(state, save.state_transformation_fns)
  for step in range(first + 1, total + 1):
    state = support.stepped(state)
    if data:
      data.count += 1
    if manager.should_save(step):
      manager.save(state, save.state_transformation_fns)
  if use_orbax:
    manager.close()
  utils.sync_global_devices('complete')
  return state


@functools.cache
def pretrained():
  """Returns a state at step 1 whose slots are not zeros."""
  return support.stepped(initializer('body', 'head').from_scratch(RNG))


class Case(stores.TestCase):
  def setUp(self):
    super().setUp()
    self.old, self.run_dir = self.root / 'old', self.root / 'run'
    self.step = self.old / 'checkpoint_1'
    self.storage.make_folder(self.run_dir)
    checkpoints.save(self.step, pretrained())

  def fine_tuning(self, **options):
    return Restore(
      self.step, 'specific', RENAME, fallback_to_scratch=True, **options
    )

  def assertRenamed(self, state):
    """Checks that `body` and its slots were restored as `new`."""
    old, new = (support.flat(x.state_dict()) for x in (pretrained(), state))
    for path in old:
      np.testing.assert_array_equal(new[path.replace('body', 'new')], old[path])

  def without_host_copy(self):
    return mock.patch.object(_read, 'state_dict', side_effect=AssertionError)


@stores.everywhere(slow=True)
class TrainScriptTest(Case):
  @parameterized.parameters(False, True)
  def test_resumed_run_equals_an_uninterrupted_run(self, use_orbax):
    init, data = initializer('new', 'head', 'prompt'), Counter()
    save = Save(period=2, checkpoint_steps=[5], keep=3, save_dataset=True)
    config = utils.CheckpointConfig(save, self.fine_tuning())
    expected = init.from_checkpoint([config.restore], init_rng=RNG)
    self.assertRenamed(expected)
    for _ in range(5):
      expected = support.stepped(expected)

    with self.without_host_copy():
      train(init, config, self.run_dir, 3, use_orbax, Counter())
      self.assertEqual(checkpoints.all_steps(self.run_dir), [1, 2])
      state = train(init, config, self.run_dir, 6, use_orbax, data)
    testing.assert_states_equal(state, expected)
    self.assertEqual(data.count, 5)
    self.assertEqual(checkpoints.all_steps(self.run_dir), [4, 5, 6])
    self.assertIn(
      b'target/prompt', stores.read(self.run_dir / 'model-info.txt')
    )

  @parameterized.parameters(False, True)
  def test_prompt_tuning_reads_the_prompt_lazily_after_each_save(
    self, use_orbax
  ):
    """Trains a prompt alone, and reads it back lazily after each save."""
    prompts = {}

    class Exporting(checkpoints.Checkpointer):
      def save(self, train_state, state_transformation_fns=()):
        super().save(train_state, state_transformation_fns)
        lazy = self.restore(step=int(train_state.step), lazy_parameters=True)
        prompts[int(lazy.step)] = lazy.state_dict()['target']['prompt'].get()

    optimizer = optimizers.MultiOptimizer([('prompt', optimizers.adam(0.1))])
    init = initializer('body', 'head', 'prompt', optimizer=optimizer)
    config = utils.CheckpointConfig(
      Save(period=1, checkpointer_cls=Exporting),
      Restore(
        self.step, 'specific', [('.*prompt.*', None)], False, True, 'float32'
      ),
    )
    if use_orbax:
      with self.assertWarnsRegex(UserWarning, 'use_orbax=False'):
        state = train(init, config, self.run_dir, 3, use_orbax)
    else:
      state = train(init, config, self.run_dir, 3, use_orbax)
      self.assertEqual(list(prompts), [1, 2, 3])
      np.testing.assert_array_equal(prompts[3], state.params['prompt'])
    tree = checkpoints.load_t5x_checkpoint(self.run_dir, lazy_parameters=True)
    got = {name: x.get() for name, x in tree['target'].items()}
    np.testing.assert_array_equal(got['prompt'], state.params['prompt'])
    np.testing.assert_array_equal(got['body'], pretrained().params['body'])

  def test_new_run_starts_from_scratch_and_its_step_can_be_pinned(self):
    config = utils.CheckpointConfig(Save(period=1, keep=1))
    train(initializer('body', 'head'), config, self.run_dir, 1, False)
    step = self.run_dir / 'checkpoint_1'
    self.assertEqual(checkpoints.all_steps(self.run_dir), [1])
    checkpoint_utils.pin_checkpoint(step)
    checkpoint_utils.remove_checkpoint_dir(step)
    checkpoint_utils.unpin_checkpoint(step)
    self.assertEqual(checkpoints.latest_step(self.run_dir), 1)
    checkpoint_utils.remove_checkpoint_dir(step)
    with self.assertSays('no such folder', error=Error):
      checkpoint_utils.pin_checkpoint(step)
    self.assertFalse(self.exists(step))


class ConfigTest(Case):
  """Checks that a config's settings apply once, however they are passed on."""

  def test_each_way_to_pass_an_assignment_map_gives_the_same_state(self):
    init, config = initializer('new', 'head'), Restore(self.old, 'all', RENAME)
    functions, reader = config.state_transformation_fns, checkpointer(init)
    restore = functools.partial(reader.restore, path=self.old)
    assigned = Restore(self.old)
    assigned.assignment_map = RENAME
    assigned.state_transformation_fns = []
    configs = [
      config,
      assigned,
      pickle.loads(pickle.dumps(config)),
      dataclasses.replace(config, mode='latest'),
      dataclasses.replace(
        Restore(self.old, assignment_map=[('target/new', 'target/head')]),
        assignment_map=RENAME,
      ),
      Restore(**vars(config)),
      Restore(self.old, state_transformation_fns=functions),
      Restore(self.old, 'all', RENAME, state_transformation_fns=functions),
    ]
    with self.without_host_copy():
      for each in configs:
        self.assertLen(each.state_transformation_fns, 1)
        self.assertRenamed(init.from_checkpoint([each]))
        self.assertRenamed(
          restore(state_transformation_fns=each.state_transformation_fns)
        )
      manager = manager_of(init, restore_cfg=config)
      self.assertRenamed(utils.restore(manager, [self.step], config))
      self.assertRenamed(
        restore(state_transformation_fns=functions, assignment_map=RENAME)
      )

  def test_map_that_is_passed_twice_is_applied_once(self):
    swap = [(r'(.*)body', r'\1head'), (r'(.*)head', r'\1body')]
    by_hand = functools.partial(
      state_utils.apply_assignment_map, assignment_map=swap
    )
    seen = []

    def look(state_dict, target, is_resuming=False):
      seen.append(state_dict['target']['head'])
      return state_dict

    config = Restore(self.old, 'all', swap, state_transformation_fns=[look])
    init, body = initializer('body', 'head'), pretrained().params['body']
    init.from_checkpoint([dataclasses.replace(config)])
    checkpointer(init, self.old).restore(
      state_transformation_fns=[by_hand, *config.state_transformation_fns]
    )
    self.assertLen(seen, 2)
    for head in seen:
      np.testing.assert_array_equal(head, body)

  def test_clearing_the_map_removes_its_function(self):
    config = Restore(
      'run', assignment_map=RENAME, state_transformation_fns=[id]
    )
    replaced = dataclasses.replace(config, assignment_map=None)
    config.assignment_map = None
    self.assertEqual(replaced.state_transformation_fns, [id])
    self.assertEqual(config, replaced)

  def test_subclass_with_t5x_signature_gets_the_map(self):
    class Old(checkpoints.Checkpointer):
      def restore(self, path, state_transformation_fns, fallback_state=None):
        return super().restore(None, path, state_transformation_fns)

    pairs = [(r'(.*)new', r'\1body')]
    config = Restore(self.old, assignment_map=pairs, checkpointer_cls=Old)
    self.assertRenamed(initializer('new', 'head').from_checkpoint([config]))

  def test_an_empty_map_loads_what_matches(self):
    init = initializer('body', 'prompt')
    config = Restore(self.old, assignment_map=(), fallback_to_scratch=True)
    with self.assertWarnsRegex(UserWarning, 'target/head'):
      state = init.from_checkpoint([config], init_rng=RNG)
    fresh = init.from_scratch(RNG).params
    testing.assert_states_equal(
      state.params, {**fresh, 'body': pretrained().params['body']}
    )
    with self.assertNoWarnings():
      warnings.filterwarnings('ignore', '`target/prompt` will train with new')
      config.strict = False
      init.from_checkpoint([config], init_rng=RNG)

  def test_fallback_state_needs_a_key_and_a_map(self):
    make = functools.partial(Restore, 'run', fallback_to_scratch=True)
    get = lambda config, rng: utils.get_fallback_state(config, str, rng)  # noqa: E731
    self.assertEqual(get(make(assignment_map=()), 7), '7')
    self.assertIsNone(get(Restore('run'), 7))
    self.assertIsNone(get(None, 7))
    with self.assertSays('assignment_map=()'):
      get(make(), 7)
    with self.assertSays('`init_rng`, and that is None'):
      get(make(assignment_map=()), None)

  @parameterized.parameters(False, True)
  def test_manager_uses_dtypes_and_best_step_settings_of_configs(
    self, use_orbax
  ):
    init = initializer('body', 'head')
    best = functools.partial(
      checkpoints.SaveBestCheckpointer,
      metric_name_to_monitor='loss',
      metric_mode='min',
      force_keep_period=3,
      keep_checkpoints_without_metrics=False,
    )
    state, manager = utils.create_checkpoint_manager_and_restore(
      init,
      init._partitioner,
      Restore(self.old, dtype='float16'),
      self.step,
      None,
      Save('bfloat16', keep=1, checkpointer_cls=best),
      self.run_dir,
      use_orbax=use_orbax,
    )
    self.assertEqual(state.params['body'].dtype, 'float16')
    for step, loss in enumerate([0.1, 0.5, 0.6, None, 0.7], 1):
      manager.save(at(state, step), metrics=loss and {'loss': loss})
    self.assertEqual(manager.all_steps(), [1, 3, 5])
    with self.assertWarnsRegex(UserWarning, 'metric_name_to_monitor'):
      manager.save(at(state, 6), metrics={'los': 0.0})
    manager.close()
    leaves = checkpoints.inspect(self.run_dir).leaves
    self.assertEqual(leaves['target/body'].dtype, 'bfloat16')

  def test_configs_must_agree_on_the_manager_class(self):
    class Mine(checkpoints.OrbaxCheckpointManagerInterface):
      pass

    init, mine = initializer('body'), {'checkpoint_manager_cls': Mine}
    make = functools.partial(manager_of, init, save_cfg=Save(**mine))
    self.assertIsInstance(make(restore_cfg=Restore('run', **mine)), Mine)
    with self.assertSays('same `checkpoint_manager_cls`'):
      make(restore_cfg=Restore('run'))
    with self.assertSays('`model_dir`'):
      make()

  def test_restore_returns_a_list_for_several_paths_and_none_for_none(self):
    init, config = initializer('body', 'head'), Restore(self.old)
    manager = manager_of(init, restore_cfg=config, ds_iter=iter([]))
    self.assertLen(utils.restore(manager, [self.step] * 2, config), 2)
    self.assertIsNone(utils.restore(manager, [], config))
    self.assertIsNone(utils.restore(manager, [self.step], None))

  def test_a_mask_may_use_a_frozen_dict(self):
    def mask(params):
      return jax.tree.map(lambda _: True, params).copy({'head': False})

    optimizer = optimizers.chain([optax.masked(optax.set_to_zero(), mask)])
    fresh = initializer('body', 'head', optimizer=optimizer).from_scratch(RNG)
    self.assertIsInstance(fresh.params, core.FrozenDict)
    after = support.stepped(fresh).params
    np.testing.assert_array_equal(after['body'], fresh.params['body'])
    self.assertFalse(np.array_equal(after['head'], fresh.params['head']))
    self.assertIs(type(pretrained().params), dict)


class Watched(_local.LocalStorage):
  """Counts the calls that look at storage, and fails one of them."""

  def __init__(self, fail_at=None):
    self.calls, self._fail_at = [], fail_at
    for name in ('stat', 'list', 'is_file', 'read', 'read_into'):
      setattr(self, name, functools.partial(self._call, getattr(self, name)))

  def _call(self, method, *args):
    self.calls.append(method.__name__)
    if len(self.calls) == self._fail_at:
      raise OSError(5, 'Input/output error')
    return method(*args)


class FindingTest(Case):
  def watching(self, fail_at=None):
    self.watched = Watched(fail_at)
    return mock.patch.dict(_storage.mounts, {str(self.root): self.watched})

  def test_first_config_with_a_checkpoint_is_chosen(self):
    find = utils.get_first_valid_restore_config_and_paths
    checkpoints.save(self.old / 'checkpoint_10', pretrained())
    steps = [str(self.step), str(self.old / 'checkpoint_10')]
    empty = Restore(self.run_dir)
    for config, paths in [
      (Restore(self.old), steps[1:]),
      (Restore([self.run_dir, self.old], 'all'), steps),
      (Restore(self.step), steps[:1]),
      (Restore(['a', 'b'], 'specific'), ['a', 'b']),
    ]:
      self.assertEqual(
        find([empty, config, Restore(self.old)]), (config, paths)
      )
    self.assertEqual(find([empty]), (None, []))
    for path in (self.root / 'typo', self.step / 'manifest.json'):
      with self.assertSays('is not a folder', str(path)):
        find([Restore(path)])
    (self.run_dir / 'model.ckpt-1.index').touch()
    with self.assertSays('TensorFlow'):
      find([empty])

  @parameterized.parameters('latest', 'all')
  def test_storage_error_is_never_taken_for_an_empty_folder(self, mode):
    init, configs = initializer('body', 'head'), [Restore(self.old, mode)]
    for call in (
      lambda: utils.get_first_valid_restore_config_and_paths(configs),
      lambda: init.from_checkpoint(configs),
      lambda: checkpoint_utils.detect_checkpoint_type(self.old),
      lambda: checkpoints.find_checkpoint(self.old),
    ):
      with self.watching():
        call()
      self.assertNotEmpty(self.watched.calls)
      for index in range(len(self.watched.calls)):
        with self.watching(index + 1), self.assertSays('Input/', error=Error):
          call()

  def test_raises_if_a_transformation_loads_a_missing_checkpoint(self):
    def merge(state_dict, target):
      return checkpoints.load(self.root / 'typo')

    config = Restore(self.step, state_transformation_fns=[merge])
    with self.assertSays('typo does not exist', error=Error):
      initializer('body').from_checkpoint_or_scratch([config], init_rng=RNG)

  def test_damaged_latest_step_is_skipped_and_saved_again(self):
    init, config = initializer('body', 'head'), utils.CheckpointConfig(Save())
    config.save.period = 1
    expected = train(init, config, self.old, 2, True)
    for file in stores.files(self.old / 'checkpoint_2'):
      if file.name != 'manifest.json':
        file.write_bytes(bytes(len(file.read_bytes())))
    with self.assertWarnsRegex(UserWarning, 'DAMAGED'):
      train(init, config, self.old, 2, True)
    state = checkpointer(init, self.old).restore(step=2)
    testing.assert_states_equal(state, expected)

  def test_should_save_lists_the_run_once(self):
    manager = manager_of(initializer('body', 'head'), model_dir=self.old)
    self.assertFalse(manager.should_save(1))
    with self.watching():
      due = [manager.should_save(step) for step in range(50)]
    self.assertEqual((due, self.watched.calls), ([False] * 2 + [True] * 48, []))
    manager.save(at(pretrained(), 7))
    self.assertEqual([manager.should_save(n) for n in (7, 8)], [False, True])
    manager.close()

  def test_restored_state_is_not_saved_again_and_a_changed_one_raises(self):
    manager = manager_of(initializer('body', 'head'), model_dir=self.old)
    self.addCleanup(manager.close)
    state = manager.restore()
    self.assertFalse(manager.save(state))
    changed = state.replace_params(jax.tree.map(jnp.negative, state.params))
    with self.assertSays('already exists', 'remove_checkpoint_dir'):
      manager.save(changed)

  @parameterized.parameters((1e-8, 10), (2, 2 * 10**9), (None, None), (0, None))
  def test_concurrent_gb_limits_the_host_memory_of_a_save(
    self, concurrent_gb, max_host_bytes
  ):
    saver = checkpointer(initializer('body', 'head'), self.run_dir)
    with mock.patch.object(_saver, 'Saver', wraps=_saver.Saver) as made:
      saver.save(pretrained(), concurrent_gb=concurrent_gb)
    self.assertEqual(made.call_args.args[1], max_host_bytes)
    testing.assert_states_equal(saver.restore(), pretrained())
    with self.assertSays('`concurrent_gb` is -1'):
      saver.save(pretrained(), concurrent_gb=-1)

  def test_lazy_leaves_read_nothing_until_asked(self):
    init, config = initializer('new', 'head', 'prompt'), self.fine_tuning()
    restore = functools.partial(
      checkpointer(init, self.old, restore_dtype='bfloat16').restore,
      fallback_state=init.from_scratch(RNG).state_dict(),
    )
    functions = config.state_transformation_fns
    for each in (functions, [*functions, state_utils.intersect_state]):
      with self.watching():
        lazy = restore(state_transformation_fns=each, lazy_parameters=True)
        if each is functions:
          self.assertNotIn('read_into', self.watched.calls)
      eager = restore(state_transformation_fns=each)
      for x, y in zip(*map(jax.tree.leaves, (lazy, eager)), strict=True):
        self.assertEqual((x.shape, x.dtype), (y.shape, y.dtype))
        np.testing.assert_array_equal(x.get(), y, strict=True)
    wide = lazy.params['new'].astype('float32')
    self.assertEqual((wide.dtype, wide.get().dtype), ('float32', 'float32'))
    with self.watching():
      tree = checkpoints.load_t5x_checkpoint(
        self.old, restore_dtype='float16', lazy_parameters=True
      )
    self.assertNotIn('read_into', self.watched.calls)
    self.assertEqual(tree['target']['body'].get().dtype, 'float16')
    tree = checkpoints.load_t5x_checkpoint(self.old, lazy_parameters=True)
    checkpoint_utils.remove_checkpoint_dir(self.step)
    with self.assertSays('pruned', error=Error):
      tree['target']['head'].get()

  def test_lazy_leaves_of_a_t5x_checkpoint_equal_the_loaded_ones(self):
    run = support.reference() / 'checkpoints/native_adafactor'
    lazy = checkpoints.load_t5x_checkpoint(run, lazy_parameters=True)
    testing.assert_states_equal(
      jax.tree.map(lambda x: x.get(), lazy), checkpoints.load(run)
    )


class AdviceTest(Case):
  """Checks that errors name T5X's arguments, and that their advice works."""

  FOREIGN = (
    'allow_missing|allow_unused|params_only|cast=|`transforms`|weight_map|'
    'restore_or_init|`iterator`'
  )
  FRESH = dict(fallback_to_scratch=True)

  @parameterized.named_parameters(
    ('missing', 'body head x', {}, dict(FRESH, assignment_map=())),
    ('unused', 'body', {}, dict(strict=False)),
    ('renamed', 'new head', {}, dict(assignment_map=RENAME)),
    (
      'no_source',
      'new head',
      dict(assignment_map=[('target/new', 'target/typo')]),
      dict(assignment_map=RENAME),
    ),
    ('fresh', 'body head', dict(assignment_map=[('.*head', None)]), FRESH),
    (
      'data',
      'body head',
      dict(restore_dataset=True),
      dict(restore_dataset=False),
    ),
    (
      'optimizer',
      'body head',
      {},
      dict(FRESH, assignment_map=[('state/.*', None)]),
      optimizers.adagrad(0.1),
    ),
  )
  def test_error_names_the_config_field_that_fixes_it(
    self, names, settings, fix, optimizer=None
  ):
    init = initializer(*names.split(), optimizer=optimizer)
    config, data = Restore(self.old, **settings), Counter()
    for restore in (
      lambda x: init.from_checkpoint([x], init_rng=RNG, ds_iter=data),
      lambda x: utils.create_checkpoint_manager_and_restore(
        init, init._partitioner, x, self.step, RNG, ds_iter=data
      ),
    ):
      with self.assertSays(*fix, error=Error) as caught:
        restore(config)
      self.assertNotRegex(str(caught.exception), self.FOREIGN)
      restore(dataclasses.replace(config, **fix))

  def test_shape_error_suggests_state_transformation_fns(self):
    with self.assertSays('Shape of', 'state_transformation_fns') as caught:
      initializer('body', 'head', size=8).from_checkpoint([Restore(self.old)])
    self.assertNotRegex(str(caught.exception), self.FOREIGN)

  def test_checkpointer_error_names_its_own_arguments(self):
    reader = checkpointer(initializer('body', 'head', 'x'), self.old)
    for options in ({}, {'allow_missing': '.*x'}):
      with self.assertSays('`fallback_state`') as caught:
        reader.restore(**options)
      self.assertNotRegex(str(caught.exception), self.FOREIGN)
    with self.assertSays('without `dataset_iterator`'):
      init = initializer('body', 'head')
      checkpointer(init, self.old, dataset_iterator=Counter()).restore()
    with self.assertSays('replace_step'):
      reader.save(at(pretrained(), -1))


def trains_and_resumes(index, root):
  init = initializer('new', 'head', 'prompt')
  start = Restore(f'{root}/old', 'all', RENAME, True, True, 'bfloat16')
  config = utils.CheckpointConfig(Save('float32', period=2), start)
  train(init, config, f'{root}/run', 2, True)
  state = train(init, config, f'{root}/run', 4, False)
  return int(utils.get_local_data(state.step))


def with_a_stale_view(index, root):
  """Restores while process 1 does not see the latest step in its listing."""

  class Stale(_local.LocalStorage):
    def list(self, folder):
      names = super().list(folder)
      return names and {k: v for k, v in names.items() if k != 'checkpoint_4'}

  init, config = initializer('new', 'head', 'prompt'), Restore(f'{root}/run')
  with mock.patch.dict(_storage.mounts, {root: Stale()} if index else {}):
    return [
      utils.get_first_valid_restore_config_and_paths([config])[1],
      int(init.from_checkpoint([config]).step),
      len(list(init.from_checkpoints([Restore(config.path, 'all')]))),
      manager_of(init, model_dir=config.path).should_save(4),
    ]


def with_an_empty_folder(index, root):
  config = Restore(f'{root}/empty' if index else f'{root}/run')
  initializer('new', 'head', 'prompt').from_checkpoint([config])


def with_a_failing_function(index, root):
  def transform(state_dict, infos):
    assert index == 0, 'It fails here.'
    return state_dict, infos

  init = initializer('body')
  checkpointer(init, f'{root}/empty').save(init.from_scratch(RNG), [transform])


@pytest.mark.slow
class HostsTest(Case):
  def test_all_hosts_get_the_same_result(self):
    self.storage.make_folder(self.root / 'empty')
    with hosts.Job(2) as job:
      self.assertEqual(job.call(trains_and_resumes, self.root), [4, 4])
      self.assertEqual(
        job.call(with_a_stale_view, self.root),
        [[[f'{self.run_dir}/checkpoint_4'], 4, 3, False]] * 2,
      )
      for result in job.run(with_an_empty_folder, self.root):
        self.assertIsInstance(result, hosts.Raised)
      for result in job.run(with_a_failing_function, self.root):
        self.assertIn('It fails here', result.message)
