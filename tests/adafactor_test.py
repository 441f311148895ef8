"""Adafactor reproduces the steps, slots and axes recorded from T5X."""

from absl.testing import parameterized
import jax
import jax.numpy as jnp
import numpy as np

from tests import support
import trainstate
from trainstate import adafactor

CASES = {
  case['name']: case for case in support.reference_json('adafactor/cases.json')
}
T5X_FAILURE = 'step_offset_ahead_of_step'


def _rule(value):
  if isinstance(value, list):
    return tuple(adafactor.FactorDim[name] for name in value)
  return adafactor.HEURISTIC_RULE if value == 'HEURISTIC' else value


def _option(name, value):
  """Converts a recorded JSON value to the argument that Adafactor takes."""
  if isinstance(value, dict) and 'hparam_map' in value:
    return adafactor.HParamMap([(k, _rule(v)) for k, v in value['hparam_map']])
  if name == 'factor_map':
    return {key: _rule(rule) for key, rule in value.items()}
  return (
    adafactor.standard_logical_factor_rules() if value == 'standard' else value
  )


def replay(case):
  """Repeats a recorded run of T5X, and returns the final state."""

  def arrays(prefix):
    found = support.reference_arrays(f'adafactor/{case["name"]}.npz', prefix)
    return support.nested(
      {k: jnp.asarray(x, case['param_dtype']) for k, x in found.items()}
    )

  optimizer = adafactor.Adafactor(
    **{k: _option(k, v) for k, v in case['options'].items()}
  )
  if case['param_axes'] is None:
    state = trainstate.FlaxOptimTrainState(optimizer.create(arrays('params/')))
  else:
    axes = support.axes_collection(case['param_axes'])
    state = trainstate.TrainState.create(
      optimizer, {'params': arrays('params/'), 'params_axes': axes}
    )
  state = state.replace_step(jnp.int32(case['start_step']))
  rates = support.reference_arrays(f'adafactor/{case["name"]}.npz')[
    'learning_rates'
  ]
  step = jax.jit(lambda state, grads, rate: state.apply_gradient(grads, rate))
  grads = jax.device_get(arrays('grads/'))
  for i, rate in enumerate(rates):
    rate = rate if case['learning_rate_from'] == 'call' else None
    state = step(state, jax.tree.map(lambda x, i=i: x[i], grads), rate)
  return state


class AdafactorTest(support.TestCase):
  def setUp(self):
    super().setUp()
    # The recorded runs had XLA's optimizations on, which affects rounding.
    jax.config.update('jax_disable_most_optimizations', False)
    self.addCleanup(jax.config.update, 'jax_disable_most_optimizations', True)

  @parameterized.parameters(*sorted(CASES.keys() - {T5X_FAILURE}))
  def test_steps_match_the_runs_recorded_from_t5x(self, name):
    case = CASES[name]
    state = replay(case)
    actual = support.flat(state.state_dict())
    expected = support.reference_arrays(f'adafactor/{name}.npz', 'final/')
    self.assertCountEqual(actual, expected)
    for path, value in expected.items():
      is_bfloat16 = path in case['final_bfloat16_keys']
      self.assertEqual(
        actual[path].dtype, jnp.bfloat16 if is_bfloat16 else value.dtype
      )
      scale = np.abs(value[np.isfinite(value)]).max(initial=0)
      np.testing.assert_allclose(
        np.asarray(actual[path], value.dtype),
        value,
        rtol=2**-7 if is_bfloat16 else 0,  # One rounding step.
        atol=1e-5 * scale,
        err_msg=path,
        strict=True,
      )
    if case['logical_axes']:
      specs = support.flat(state.as_logical_axes().state_dict())
      self.assertEqual(
        {k: x if x is None else list(x) for k, x in specs.items()},
        case['logical_axes'],
      )

  def test_state_stays_finite_if_step_offset_exceeds_the_step(self):
    self.assertTrue(CASES[T5X_FAILURE]['final_has_nan'])
    for leaf in jax.tree.leaves(replay(CASES[T5X_FAILURE])):
      self.assertTrue(np.isfinite(leaf).all())

  def test_standard_factor_rules_match_t5x(self):
    rules = adafactor.standard_logical_factor_rules()
    recorded = support.reference_json('partitioning.json')
    self.assertEqual(
      {k: v.name for k, v in rules.items()},
      recorded['standard_logical_factor_rules'],
    )

  def test_error_names_a_parameter_that_cannot_be_factored(self):
    optimizer = adafactor.Adafactor(
      logical_factor_rules=adafactor.standard_logical_factor_rules()
    )
    with self.assertSays("no rule for the axis 'experts' of `moe/w`"):
      support.make_state(optimizer, {'moe/w': ((2, 2), ('experts', 'mlp'))})
    with self.assertSays('`moe/w` has shape (2, 2, 2)', 'cannot guess'):
      support.make_state(
        adafactor.Adafactor(), {'moe/w': ((2, 2, 2), ('a', 'b', 'c'))}
      )

  def test_hparam_map_uses_the_first_matching_rule(self):
    table = adafactor.HParamMap([('bias', 1), ('mlp', 2)])
    self.assertEqual(
      table({'mlp': {'bias': 0, 'kernel': 0}}),
      {'mlp': {'bias': 1, 'kernel': 2}},
    )
    self.assertRaises(KeyError, lambda: table['other'])
    self.assertIs(
      adafactor.factor_name_to_factordim('COL'), adafactor.FactorDim.COLUMN
    )
