"""Tests the options of `restore`, and loading into a changed model."""

import collections
from typing import Any

from absl.testing import parameterized
from flax import core
from flax import struct
import jax
import jax.numpy as jnp
import numpy as np

from tests import support
import trainstate
from trainstate import adafactor
from trainstate import checkpoints
from trainstate import extras
from trainstate import optimizers
from trainstate import testing

Error = checkpoints.CheckpointError
LORA = {
  **support.SPECS,
  'lora/a': ((8, 2), ('embed', 'kv')),
  'lora/b': ((2, 8), ('kv', 'mlp')),
}


@struct.dataclass
class Lazy:
  step: Any
  params: Any
  ema: Any


def factored():
  return adafactor.Adafactor(
    0.1,
    min_dim_size_to_factor=4,
    logical_factor_rules=adafactor.standard_logical_factor_rules(),
  )


class RestoreCase(support.TestCase):
  def restore(self, saved, target, **options):
    checkpoints.save(self.tmp, saved, overwrite=True)
    return checkpoints.restore(self.tmp, target, **options)

  def trained(self, *args, **kwargs):
    return support.stepped(support.make_state(*args, **kwargs, seed=1))


class RulesTest(RestoreCase):
  def test_the_error_lists_every_difference_and_its_remedy(self):
    saved = self.trained(specs={**support.SPECS, 'old/w': ((2,), ('kv',))})
    target = support.make_state(
      specs={**LORA, 'embed/embedding': ((20, 8), ('vocab', 'embed'))}
    )
    with self.assertSays(
      'Shape of `target/embed/embedding` in checkpoint (16, 8) does not '
      'match expected (20, 8).',
      'Not in the checkpoint: target/lora/a, target/lora/b',
      'Not in the target: target/old/w',
      "allow_missing=['target/lora/.*']",
      "allow_unused=['target/old/.*']",
      'checkpoints.resize',
      error=Error,
    ):
      self.restore(saved, target)
    result = self.restore(
      saved,
      target,
      allow_missing=['target/lora/.*'],
      allow_unused=['target/old/.*'],
      transforms=[checkpoints.resize('target/embed/embedding')],
    )
    self.assertIs(result.state.params['lora']['a'], target.params['lora']['a'])
    for line in (
      'kept: 6',
      'dropped: 3',
      'target/embed/embedding: resized from (16, 8) to (20, 8)',
    ):
      self.assertIn(line, str(result.report))

  def test_other_dtype_needs_cast_and_only_floats_are_cast(self):
    saved, narrow = {'x': np.float32([1.7])}, {'x': jnp.zeros(1, jnp.bfloat16)}
    with self.assertSays('cast=True', error=Error):
      self.restore(saved, narrow)
    self.assertEqual(
      self.restore(saved, narrow, cast=True).state['x'], jnp.bfloat16(1.7)
    )
    for stored, wanted in ((saved, np.int32([0])), ({'x': 1.7}, 0)):
      with self.assertSays('Only floats', error=Error):
        self.restore(stored, {'x': wanted}, cast=True)
    with self.assertSays('do not fit in float16', error=Error):
      self.restore({'x': np.float32([1e6])}, {'x': np.float16([0])}, cast=True)

  def test_step_of_any_integer_type_restores_if_it_fits(self):
    state = support.make_state()
    for step in (5, np.int64(5), np.uint8(5)):
      result = self.restore(state.replace_step(step), state).state.step
      self.assertEqual((result, result.dtype), (5, jnp.int32))
    with self.assertSays('do not fit in int32', error=Error):
      self.restore(state.replace_step(2**40), state)

  def test_an_abstract_leaf_is_never_returned(self):
    target = support.abstract(support.make_state(specs=LORA))
    with self.assertSays('target/lora/a', 'restore_or_init', error=Error):
      self.restore(self.trained(), target, allow_missing='target/lora/.*')

  def test_raises_if_a_pattern_is_unused_or_nothing_is_loaded(self):
    with self.assertSays('Unused patterns in `allow_missing`', error=Error):
      self.restore({'a': 1}, {'a': 0}, allow_missing='b')
    with self.assertSays('Nothing would be loaded', error=Error):
      self.restore(
        {'params': {'w': 1}},
        {'model': {'w': 0}},
        allow_missing='.*',
        allow_unused='.*',
      )
    with self.assertSays('not a regular expression', error=Error):
      self.restore({'a': 1}, {'a': 0}, allow_unused='*')

  @parameterized.parameters((None,), (core.FrozenDict(),))
  def test_empty_field_of_the_target_takes_the_stored_tree(self, nothing):
    ema = core.freeze({'w': jnp.full(2, 3.0), 'history': (1, [2])})
    off, on = (Lazy(0, {'w': jnp.ones(2)}, x) for x in (nothing, ema))
    adopted = self.restore(on, off).state
    self.assertEqual(jax.tree.structure(adopted), jax.tree.structure(on))
    testing.assert_states_equal(adopted, on)
    with self.assertWarnsRegex(UserWarning, 'ema/w'):
      testing.assert_states_equal(self.restore(off, on).state, on)
    self.assertIs(
      self.restore(on, off.replace(ema=trainstate.UNUSED)).state.ema,
      trainstate.UNUSED,
    )
    with self.assertSays('Pair', 'Give the target', error=Error):
      self.restore(on.replace(ema=collections.namedtuple('Pair', 'a')(1)), off)

  def test_none_among_parameters_counts_as_absent(self):
    state = support.make_state(optimizers.sgd(0.1))
    holed = state.replace_params({**state.params, 'embed': None})
    for saved, target in ((holed, state), (state, holed)):
      with self.assertSays('target/embed/embedding', error=Error):
        self.restore(saved, target)

  def test_result_of_load_restores_into_a_live_state(self):
    saved = self.trained()
    checkpoints.save(self.tmp, saved)
    loaded = checkpoints.load(self.tmp)
    testing.assert_states_equal(
      support.make_state().restore_state(loaded), saved
    )
    testing.assert_states_equal(
      self.restore(loaded, support.make_state()).state, saved
    )
    self.assertEqual(
      self.restore({'0': 1, '1': [2]}, (0, (0,))).state, (1, (2,))
    )

  def test_result_has_the_container_types_of_the_target(self):
    frozen = trainstate.TrainState.create(
      optimizers.adam(0.1), core.freeze(support.variables(support.SPECS))
    )
    for target in (
      frozen,
      support.make_state(),
      support.make_state().for_inference(),
    ):
      result = self.restore(self.trained(), target).state
      self.assertEqual(jax.tree.structure(result), jax.tree.structure(target))

  def test_prng_key_is_typed_or_raw_as_in_the_target(self):
    typed, raw = jax.random.key(3), jax.random.PRNGKey(3)
    testing.assert_states_equal(
      self.restore([raw], [jax.random.key(0)]).state, [typed]
    )
    testing.assert_states_equal(
      self.restore([typed], [jax.random.PRNGKey(0)]).state, [raw]
    )

  def test_slots_of_another_optimizer_warn_unless_params_only(self):
    saved, target = (
      self.trained(),
      support.make_state(optimizers.adabelief(0.1)),
    )
    with self.assertWarnsRegex(UserWarning, 'adam.*adabelief'):
      self.restore(saved, target)
    with self.assertNoWarnings():
      warm = self.restore(saved, target, params_only=True).state
    testing.assert_states_equal(warm, target.replace_params(saved.params))


class SurgeryTest(RestoreCase):
  def test_slots_and_extras_follow_a_rename(self):
    def make(name, seed):
      state = support.make_state(
        specs={f'{name}/w': ((4,), ('mlp',))}, seed=seed
      )
      return support.stepped(
        state.replace_extras(ema=extras.Ema.create(state.params))
      )

    result = self.restore(
      make('old', 1),
      make('new', 2),
      assignment_map=[('target/new/(.*)', r'target/old/\1')],
    )
    testing.assert_states_equal(result.state, make('new', 1))
    with self.assertSays(
      "Parameter 'target/x' does not exist in restore checkpoint.", error=Error
    ):
      self.restore(
        make('old', 1),
        make('new', 2),
        assignment_map=[('target/new/w', 'target/x')],
      )

  @parameterized.product(
    size=(4, 12, 24), optimizer=(lambda: optimizers.adam(0.1), factored)
  )
  def test_slots_follow_a_resized_parameter(self, size, optimizer):
    def make_state():
      return support.make_state(
        optimizer(), {'table': ((size, 8), ('vocab', 'embed'))}
      )

    saved = self.trained(optimizer(), {'table': ((16, 8), ('vocab', 'embed'))})
    checkpoints.save(self.tmp, saved)
    state = checkpoints.restore_or_init(
      self.tmp,
      make_state,
      partitioner=support.partitioner(2, 4),
      transforms=[checkpoints.resize('target/table', axis=0)],
    ).state
    table = state.params['table']
    np.testing.assert_array_equal(table[:16], saved.params['table'][:size])
    np.testing.assert_array_equal(table[16:], make_state().params['table'][16:])
    self.assertEqual(table.sharding.spec, jax.P('model', None))
    if optimizer is factored:  # `v_row` runs along the shorter side.
      new = getattr(
        state.param_states['table'], 'v_row' if size < 8 else 'v_col'
      )
      old = saved.param_states['table'].v_col
    else:
      new, old = (
        state.param_states[0].nu['table'],
        saved.param_states[0].nu['table'],
      )
    np.testing.assert_array_equal(new[:16], old[:size])
    self.assertFalse(new[16:].any())

  @parameterized.product(
    axis=(0, 1),
    shape=((8, 12), (12, 8), (8, 8)),
    optimizer=(lambda: optimizers.adam(0.1), factored),
  )
  def test_stacked_layers_train_on_as_the_unrolled_ones_do(
    self, axis, shape, optimizer
  ):
    names = ('mlp', 'embed')
    unrolled = self.trained(
      optimizer(), {f'layers_{i}/w': (shape, names) for i in range(11)}
    )
    spec = (
      (*shape[:axis], 11, *shape[axis:]),
      (*names[:axis], 'layers', *names[axis:]),
    )
    target = support.abstract(
      support.make_state(optimizer(), {'layers/w': spec})
    )
    stack = checkpoints.stack(
      'target/layers/(.*)', r'target/layers_{i}/\1', axis=axis
    )
    unstack = checkpoints.unstack(
      'target/layers_{i}/(.*)', r'target/layers/\1', axis=axis
    )
    scanned = self.restore(unrolled, target, transforms=[stack]).state
    back = self.restore(
      support.stepped(scanned), unrolled, transforms=[unstack]
    ).state
    testing.assert_states_equal(back, support.stepped(unrolled), atol=1e-5)

  def test_adapter_restores_over_a_separately_saved_base(self):
    tuned, base = self.trained(specs=LORA), self.trained()
    checkpoints.save(self.tmp / 'base', base)
    checkpoints.save(self.tmp / 'adapter', tuned, select='target/lora/.*')
    self.assertCountEqual(
      checkpoints.inspect(self.tmp / 'adapter').leaves,
      ['target/lora/a', 'target/lora/b'],
    )
    state = checkpoints.restore_or_init(
      self.tmp / 'base',
      lambda: support.make_state(specs=LORA),
      partitioner=support.partitioner(2, 4),
      params_only=True,
      allow_missing='target/lora/.*',
    ).state
    self.assertEqual(
      state.params['lora']['b'].sharding.spec, jax.P(None, 'model')
    )
    state = checkpoints.restore(
      self.tmp / 'adapter',
      state,
      params_only=True,
      allow_missing='target/(embed|mlp)/.*',
    ).state
    testing.assert_states_equal(
      state.params, {**base.params, 'lora': tuned.params['lora']}
    )
    self.assertEqual(state.step, 0)

  def test_only_the_needed_arrays_are_read(self):
    state = support.make_state(specs={'w': ((1024, 1024), ('embed', 'mlp'))})
    checkpoints.save(self.tmp, state)
    for read, expected in (
      (lambda: checkpoints.inspect(self.tmp), 0),
      (lambda: checkpoints.load(self.tmp, select='target/.*'), 1),
      (lambda: checkpoints.restore(self.tmp, state, params_only=True), 1),
      (lambda: checkpoints.restore(self.tmp, state.for_inference()), 1),
      (lambda: checkpoints.restore(self.tmp, state), 3),
    ):
      before = support.bytes_read()
      read()
      self.assertAlmostEqual(
        (support.bytes_read() - before) / 2**22, expected, delta=0.1
      )
