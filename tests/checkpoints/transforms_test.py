"""Tests a restore's values and errors in every combination of transforms."""

import itertools

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np

from tests import support
from tests.checkpoints import restore_test
from trainstate import checkpoints
from trainstate import testing
from trainstate.checkpoints._core import _source
from trainstate.checkpoints._mapping import _rules
from trainstate.checkpoints._restore import _restore

Error = checkpoints.CheckpointError
Rule = checkpoints.Rule

# Each way of mapping stored arrays to the leaf `w`: a function that builds the
# stored tree from its value, and the restore's options.
ROUTES = {
  'same': (lambda x: {'w': x}, {}),
  'rename': (lambda x: {'v': x}, {'assignment_map': [('w0?', 'v')]}),
  'stack': (
    lambda x: {'v0': x[0], 'v1': x[1]},
    {'transforms': [checkpoints.stack('w', 'v{i}')]},
  ),
  'unstack': (
    lambda x: {'v': x[:, None]},
    {'transforms': [checkpoints.unstack('w{i}', 'v', axis=1)]},
  ),
  'transpose': (lambda x: {'v': x.T}, Rule('v', 'w', 'a b -> b a')),
  'gather': (lambda x: {'v0': x[0], 'v1': x[1]}, Rule('v{l}', 'w', 'd -> l d')),
  'split': (lambda x: {'v': x[None]}, Rule('v', 'w{l}', 'l a b -> a b')),
  'concat': (lambda x: {'v': x}, Rule('v', '{c:w}', concat=0)),
  'function': (lambda x: {'v': -x}, Rule('v', 'w', load=np.negative)),
}
# The target's number of columns (3 are stored), and the fill value.
RESIZES = ((3, None), (2, None), (5, None), (5, 7))
EVERY = [
  (route, *resize) for route, resize in itertools.product(ROUTES, RESIZES)
]


def restore(route, value, initial, fill, *, resized=True, cast=True):
  store, options = ROUTES[route]
  if isinstance(options, Rule):
    options = {'weight_map': checkpoints.WeightMap([options])}
  resize = [checkpoints.resize('w0?', axis=1, fill=fill)] if resized else []
  transforms = [*options.get('transforms', ()), *resize]
  rules = _rules.Rules(**{**options, 'transforms': transforms}, cast=cast)
  name = 'w0' if route in ('unstack', 'split') else 'w'
  source = _source.MemorySource('memory', store(value))
  return (
    _restore.Restorer({name: initial}, rules).from_source(source).state[name]
  )


class CombinationTest(support.TestCase):
  @parameterized.parameters(EVERY)
  def test_values_are_right_for_every_pair_of_float_types(
    self, route, columns, fill
  ):
    floats = (np.float32, np.float16, jnp.bfloat16)
    for old, new in itertools.product(floats, floats):
      value = (np.arange(6).reshape(2, 3) / 7).astype(old)
      # The initial values and the fill must not be rounded to the stored dtype.
      initial = np.full((2, columns), 1.2345678, new)
      own_fill = fill and 0.1234567
      expected = np.full_like(initial, own_fill) if fill else initial.copy()
      expected[:, :3] = value[:, :columns].astype(new)
      result = restore(route, value, initial, own_fill)
      testing.assert_states_equal(result, expected)

  @parameterized.parameters(EVERY)
  def test_overflow_and_disallowed_changes_raise(self, route, columns, fill):
    def refuses(cause, value, dtype, stored=np.float32, **options):
      value = np.array([[0, 0, 0], [0, value, 0]], stored)
      with self.assertSays(cause, error=Error):
        restore(route, value, np.zeros((2, columns), dtype), fill, **options)

    refuses('do not fit in float16', 1e6, np.float16)
    refuses('do not fit in bfloat16', 3.4e38, jnp.bfloat16)
    refuses('do not fit in float8_e4m3fn', 1e3, jnp.float8_e4m3fn)
    refuses('do not fit in float8_e4m3fn', np.inf, jnp.float8_e4m3fn)
    refuses('do not fit in float4_e2m1fn', 100, jnp.float4_e2m1fn)
    refuses('cast=True', 1, np.float16, cast=False)
    refuses('Only floats', 1, np.int32)
    refuses('Only floats', 1, np.int8, stored=np.int32)
    if columns != 3:
      refuses(f'(2, {columns})', 1, np.float32, resized=False)

  @parameterized.parameters(*ROUTES)
  def test_a_fill_has_to_fit_the_targets_type(self, route):
    for fill, old, new in (
      (1e6, np.float16, np.float16),
      (1e6, np.float32, np.float16),
      (0.5, np.int32, np.int32),
      (300, np.int8, np.int8),
      (-1, np.uint8, np.uint8),
      (np.nan, np.int32, np.int32),
    ):
      with self.assertSays('`fill`', f'in {np.dtype(new)}', error=Error):
        restore(route, np.ones((2, 3), old), np.zeros((2, 4), new), fill)
    for fill in (1e6, -np.inf):
      result = restore(
        route, np.ones((2, 3), 'f2'), np.zeros((2, 4), 'f4'), fill
      )
      self.assertEqual(result[1, 3], fill)


class ResizeKeysTest(restore_test.RestoreCase):
  @parameterized.product(count=[2, 8], impl=['threefry2x32', 'rbg'])
  def test_old_keys_load_and_new_ones_keep_their_values(self, count, impl):
    old, new = (
      jax.random.split(jax.random.key(n, impl=impl), n) for n in (4, count)
    )
    mesh = jax.sharding.Mesh(jax.devices()[:2], ('x',))
    new = jax.device_put(new, jax.NamedSharding(mesh, jax.P('x')))
    data = jax.random.key_data
    expected = np.concatenate([data(old), np.asarray(data(new))[4:]])[:count]
    resize = checkpoints.resize('k', axis=-1)
    for stored in (old, data(old)):
      state = self.restore({'k': stored}, {'k': new}, transforms=resize).state
      self.assertEqual(state['k'].dtype, new.dtype)
      np.testing.assert_array_equal(data(state['k']), expected)

  def test_a_fill_is_refused(self):
    keys = jax.random.split(jax.random.key(0), 3)
    resize = checkpoints.resize('k', fill=0)
    with self.assertSays('PRNG keys', 'Leave out `fill`', error=Error):
      self.restore({'k': keys[:2]}, {'k': keys}, transforms=resize)


class StackTest(restore_test.RestoreCase):
  def test_prng_keys_can_be_stacked_and_unstacked(self):
    keys = jax.random.split(jax.random.key(0), 3)
    layers = {f'k{n}': keys[n] for n in range(3)}
    stack, unstack = (
      checkpoints.stack('k', 'k{i}'),
      checkpoints.unstack('k{i}', 'k'),
    )
    for saved, target, transform in (
      (layers, {'k': keys}, stack),
      ({'k': keys}, layers, unstack),
    ):
      result = self.restore(
        saved, support.abstract(target), transforms=transform
      )
      testing.assert_states_equal(result.state, target)

  @parameterized.parameters(6, 16)
  def test_adafactors_rows_stay_rows_when_layers_are_also_resized(self, rows):
    names = ('mlp', 'embed')
    saved = self.trained(
      restore_test.factored(), {f'w{i}': ((8, 12), names) for i in range(3)}
    )
    target = support.make_state(
      restore_test.factored(), {'w': ((3, rows, 12), ('layers', *names))}
    )
    transforms = [
      checkpoints.stack('target/w', 'target/w{i}'),
      checkpoints.resize('target/w', axis=1),
    ]
    slots = self.restore(
      saved, target, transforms=transforms
    ).state.param_states['w']
    (along_rows,) = [
      x for x in (slots.v_row, slots.v_col) if x.shape[1] == rows
    ]
    np.testing.assert_array_equal(
      along_rows[2, :8], saved.param_states['w2'].v_row[:rows]
    )


class AdviceTest(support.TestCase):
  def test_error_has_its_problem_and_its_advice_as_data(self):
    checkpoints.save(self.tmp / 'step', {'a': 1, 'b': 1})
    with self.assertRaises(Error) as caught:
      checkpoints.restore(self.tmp / 'step', {'a': 0, 'c': 0})
    error = caught.exception
    self.assertEndsWith(error.problem, 'Not in the target: b')
    self.assertEqual(
      error.advice['allow_unused'],
      "To leave the stored ones unread, pass allow_unused=['b'].",
    )
    self.assertEqual(
      str(error), '\n'.join([error.problem, *error.advice.values()])
    )
