"""Tests restoring low-precision states, and slots that are not stored."""

import itertools

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests import support
import trainstate
from trainstate import adafactor
from trainstate import checkpoints
from trainstate import extras
from trainstate import optimizers
from trainstate import testing
from trainstate.optimizers import _rounding

FORMS = {
  'float32': ('float32', {}),
  'bfloat16': ('bfloat16', dict(slots='bfloat16')),
  'int8': ('bfloat16', dict(slots='int8')),
  'master': ('bfloat16', dict(slots='int8', master_weights=True)),
}
MU, MASTER = 'state/param_states/0/mu/', 'state/param_states/master_weights/'
STACK = checkpoints.stack('target/w', 'target/w{i}')
UNSTACK = checkpoints.unstack('target/w{i}', 'target/w')


def make_state(form, shapes=None, optimizer=None, seed=0):
  dtype, options = FORMS[form]
  specs = {
    name: (shape, (*[None] * (len(shape) - 2), 'embed', 'mlp'))
    for name, shape in (shapes or {'w': (48, 128), 'small': (4, 8)}).items()
  }
  variables = support.variables(specs, seed)
  variables['params'] = optax.tree.cast(variables['params'], dtype)
  optimizer = optimizer or optimizers.adam(0.01)
  if options:
    optimizer = optimizers.low_precision(optimizer, **options)
  return trainstate.TrainState.create(optimizer, variables)


def floats(state):
  """Returns the state's leaves in float32, by path, with int8 slots decoded."""
  leaves = jax.device_get(support.flat(state.state_dict()))
  for path in [path for path in leaves if path.endswith('/int8_codes')]:
    slot = path.removesuffix('/int8_codes')
    parts = leaves.pop(path), leaves.pop(f'{slot}/int8_scales')
    leaves[slot] = _rounding.from_int8(*parts)
  return {path: np.float32(x) for path, x in leaves.items() if x is not None}


class Case(support.TestCase):
  def saved(self, state, name='c'):
    checkpoints.save(self.tmp / name, state)
    return self.tmp / name

  def assertClose(self, got, expected):
    """Asserts that two arrays differ by less than one int8 step."""
    scale = abs(expected).max()
    error = abs((abs(got) / scale) ** 0.25 - (abs(expected) / scale) ** 0.25)
    self.assertLess(error.max(), 1 / 127)
    np.testing.assert_array_equal(np.sign(got), np.sign(expected))


class FormsTest(Case):
  def test_a_resume_is_exact(self):
    state = support.stepped(make_state('master'))
    resumed = checkpoints.restore(self.saved(state), support.abstract(state))
    testing.assert_states_equal(
      support.stepped(resumed.state), support.stepped(state)
    )

  def test_cast_converts_between_all_precisions(self):
    partitioner = support.partitioner(2, 4, shard_optimizer_state=True)
    states = {form: support.stepped(make_state(form)) for form in FORMS}
    paths = {form: self.saved(state, form) for form, state in states.items()}
    for old, new in itertools.permutations(FORMS, 2):
      with self.subTest(f'{old} to {new}'):
        target = partitioner.abstract_init(lambda new=new: make_state(new))
        with self.assertSays('cast=True', error=checkpoints.CheckpointError):
          checkpoints.restore(paths[old], target)
        state = checkpoints.restore(paths[old], target, cast=True).state
        self.assertEqual(
          *[jax.tree.map(lambda x: x.dtype, x) for x in (state, target)]
        )
        before, after = floats(states[old]), floats(state)
        self.assertClose(after[MU + 'w'], before[MU + 'w'])
        np.testing.assert_array_equal(after[MU + 'small'], before[MU + 'small'])
        exact = before.get(MASTER + 'w', before['target/w'])
        dtype = FORMS[new][0]
        np.testing.assert_array_equal(state.params['w'], exact.astype(dtype))
        if new == 'master':
          np.testing.assert_array_equal(after[MASTER + 'w'], exact)

  def test_cast_works_for_multi_optimizer_and_adafactor(self):
    def make(form):
      members = [
        ('w', adafactor.Adafactor(0.01, beta1=0.9)),
        ('small', optimizers.adam(0.1)),
      ]
      if options := FORMS[form][1]:
        members = [
          (k, optimizers.low_precision(x, **options)) for k, x in members
        ]
      variables = support.variables(
        {'w': ((48, 128), 'ab'), 'small': ((4,), 'a')}
      )
      variables['params'] = optax.tree.cast(variables['params'], FORMS[form][0])
      optimizer = optimizers.MultiOptimizer(members)
      return trainstate.TrainState.create(optimizer, variables)

    old = support.stepped(make('float32'))
    target = jax.eval_shape(lambda: make('master'))
    with self.assertNoWarnings():
      new = floats(
        checkpoints.restore(self.saved(old), target, cast=True).state
      )
    slots = 'state/param_states/0/'
    self.assertClose(new[slots + 'w/m'], floats(old)[slots + 'w/m'])
    np.testing.assert_array_equal(
      new[slots + 'master_weights/w'], old.params['w']
    )

  def test_replaced_parameters_take_precedence_over_master_weights(self):
    state = make_state('master')
    state = state.replace_params(optax.tree.ones_like(state.params))
    target = jax.eval_shape(lambda: make_state('float32'))
    result = checkpoints.restore(self.saved(state), target, cast=True).state
    np.testing.assert_array_equal(result.params['w'], 1)

  def test_report_lists_int8_slots_by_their_codes_and_scales(self):
    path = self.saved(make_state('int8', {'w': (48, 128), 'old': (48, 128)}))
    report = checkpoints.restore(
      path,
      make_state('int8', {'w': (48, 128), 'new': (48, 128)}),
      allow_missing='target/new',
      allow_unused='target/old',
    ).report
    self.assertIn(MU + 'w/int8_scales', report.loaded)
    self.assertIn(MU + 'new/int8_codes', report.kept)
    self.assertIn(MU + 'old/int8_codes', report.dropped)


class TransformsTest(Case):
  # With the second shape, a single layer's slots are small enough to stay
  # float32, but those of the stack are not.
  @parameterized.product(
    form=('bfloat16', 'master'), shape=[(40, 128), (32, 64)]
  )
  def test_low_precision_slots_follow_stack_and_unstack(self, form, shape):
    layers = support.stepped(
      make_state(form, {f'w{i}': shape for i in range(3)})
    )
    target = support.partitioner(2, 4).abstract_init(
      lambda: make_state(form, {'w': (3, *shape)})
    )
    stacked = checkpoints.restore(
      self.saved(layers), target, transforms=[STACK]
    ).state
    expected = np.stack([floats(layers)[f'{MU}w{i}'] for i in range(3)])
    self.assertClose(floats(stacked)[MU + 'w'], expected)
    again = checkpoints.restore(
      self.saved(stacked, 'd'), support.abstract(layers), transforms=[UNSTACK]
    ).state
    if shape == (40, 128):
      testing.assert_states_equal(again, layers)
    self.assertClose(floats(again)[MU + 'w2'], expected[2])

  @parameterized.product(
    shape=[(64, 128), (48, 160), (48, 96), (8, 8)], fill=[None, 0]
  )
  def test_int8_slots_and_master_weights_follow_a_resize(self, shape, fill):
    old = support.stepped(make_state('master', {'w': (48, 128)}))
    target = make_state('master', {'w': shape}, seed=1)
    new = checkpoints.restore(
      self.saved(old),
      target,
      transforms=[checkpoints.resize('target/w', fill=fill)],
    ).state
    shared = tuple(map(slice, np.minimum(shape, (48, 128))))
    expected = np.zeros(shape, np.float32)
    expected[shared] = floats(old)[MU + 'w'][shared]
    self.assertClose(floats(new)[MU + 'w'], expected)
    master = floats(new)[MASTER + 'w']
    np.testing.assert_array_equal(
      master[shared], floats(old)[MASTER + 'w'][shared]
    )
    np.testing.assert_array_equal(master.astype(jnp.bfloat16), new.params['w'])

  def test_new_rows_keep_an_initial_value_that_is_not_zero(self):
    def make(rows):
      return make_state('int8', {'w': (rows, 128)}, optimizers.adagrad(0.1))

    new = checkpoints.restore(
      self.saved(make(48)),
      make(64),
      transforms=[checkpoints.resize('target/w')],
    ).state
    sums = floats(new)['state/param_states/0/sum_of_squares/w']
    np.testing.assert_allclose(sums, 0.1, rtol=1e-6)


def scalar_state(tx, value=1.0):
  variables = {'params': {'w': jnp.full(2, value)}}
  return trainstate.TrainState.create(optimizers.OptaxWrapper(tx), variables)


SCHEDULE = optax.linear_schedule(1.0, 0.0, 10)


class MissingSlotsTest(Case):
  def resumed(self, old, new, **options):
    """Trains four steps with `old`, and restores with the optimizer `new`."""
    state = scalar_state(old)
    for _ in range(4):
      state = support.stepped(state)
    options = options or dict(allow_missing='state/param_states/.*')
    path = self.saved(state)
    return checkpoints.restore(path, scalar_state(new, 7.0), **options).state

  @parameterized.parameters(
    (optax.sgd, 4),
    (optax.adam, 4),
    (optax.inject_hyperparams(optax.sgd), 4),
    (lambda rate: optax.MultiSteps(optax.sgd(rate), 2), 2),
  )
  def test_a_new_schedule_goes_on_from_the_step(self, make, updates):
    with self.assertWarnsRegex(UserWarning, 'schedule'):
      state = self.resumed(make(0.5), make(SCHEDULE))
    leaves = support.flat(state.state_dict())
    counts = {int(x) for path, x in leaves.items() if path.endswith('/count')}
    self.assertEqual(counts, {updates})

  def test_error_explains_how_to_continue_or_restart_a_schedule(self):
    with self.assertSays(
      'allow_missing',
      'go on from the restored step',
      'assignment_map',
      error=checkpoints.CheckpointError,
    ):
      self.resumed(optax.sgd(0.5), optax.sgd(SCHEDULE), cast=False)
    fresh = [('state/param_states/1/count', None)]
    state = checkpoints.restore(
      self.tmp / 'c', scalar_state(optax.sgd(SCHEDULE)), assignment_map=fresh
    ).state
    self.assertEqual((state.step, state.param_states[1].count), (4, 0))

  def test_a_counter_starts_afresh_with_its_moments(self):
    with self.assertWarnsRegex(UserWarning, 'schedule'):
      state = self.resumed(optax.sgd(0.5), optax.adam(SCHEDULE))
    self.assertEqual([x.count for x in state.param_states], [0, 4])

  @parameterized.parameters(
    (optax.contrib.schedule_free_adamw(0.1), 'z'),
    (optax.contrib.dog(), 'init_params'),
    (optax.contrib.prodigy(), 'params0'),
    (optax.contrib.cocob(), 'init_particles'),
    (optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.1)), 'cache'),
    *[(optax.contrib.madgrad(0.1), 'x0')]
    if hasattr(optax.contrib, 'madgrad')
    else [],
  )
  def test_a_copy_of_the_weights_starts_from_the_restored_ones(self, tx, name):
    state = self.resumed(optax.sgd(0.5), tx, params_only=True)
    self.assertLess(state.params['w'][0], 1)
    copy = optax.tree.get(state.param_states, name)
    testing.assert_states_equal(copy, state.params)

  def test_old_checkpoint_with_float_slots_of_integers_restores(self):
    params = {'w': jnp.ones(2), 'ids': jnp.array([1, 2**24 + 1])}
    state = trainstate.TrainState.create(
      optimizers.adam(0.1),
      {'params': params},
      extras={'ema': extras.Ema.create(params)},
    )
    stored, wide = state.state_dict(), optax.tree.cast(params, jnp.float32)
    stored['extras']['ema']['params'] = wide
    stored['state']['param_states']['0']['mu']['ids'] = wide['ids']
    restored = checkpoints.restore(self.saved(stored), support.abstract(state))
    testing.assert_states_equal(restored.state, state)
