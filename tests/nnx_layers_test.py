"""Every layer in `nnx` resumes from its own checkpoint, and so do ties."""

import inspect

from absl.testing import parameterized
from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import support
from trainstate import TrainState
from trainstate import checkpoints
from trainstate import optimizers
from trainstate import testing


def linear(rngs):
  return nnx.Linear(4, 4, rngs=rngs)


def rnn(rngs):
  return nnx.RNN(nnx.SimpleCell(4, 4, rngs=rngs), rngs=rngs)


# The arguments that a layer requires, by name.
WIDTHS = 'in_features out_features features hidden_features num_features'
ARGUMENTS = {
  **dict.fromkeys(WIDTHS.split(), lambda _: 4),
  'num_embeddings': lambda _: 4,
  'lora_rank': lambda _: 2,
  'num_heads': lambda _: 2,
  'kernel_size': lambda _: (2,),
  'rate': lambda _: 0.5,
  'einsum_str': lambda _: '...a,ab->...b',
  'kernel_shape': lambda _: (4, 4),
  'layer_instance': linear,
  'cell': lambda rngs: nnx.GRUCell(4, 4, rngs=rngs),
  'forward_rnn': rnn,
  'backward_rnn': rnn,
}
SPECIAL = {
  'GroupNorm': lambda rngs: nnx.GroupNorm(4, 2, rngs=rngs),
  'Sequential': lambda rngs: nnx.Sequential(linear(rngs), nnx.relu),
  'List': lambda rngs: nnx.List([linear(rngs)]),
  'Dict': lambda rngs: nnx.Dict(a=linear(rngs)),
}
LAYERS = sorted(
  name
  for name, x in vars(nnx).items()
  if inspect.isclass(x) and issubclass(x, nnx.Module) and x is not nnx.Module
  if name in SPECIAL or x.__module__.startswith('flax.nnx.nn.')
  if name != 'RNNCellBase'
)


class Model(nnx.Module):
  def __init__(self, name, seed):
    rngs, cls = nnx.Rngs(seed), getattr(nnx, name)
    self.first = linear(rngs)  # Some layers have no parameter.
    if name in SPECIAL:
      self.layer = SPECIAL[name](rngs)
      return
    parameters = inspect.signature(cls.__init__).parameters
    if name == 'LoRALinear':
      parameters = {**parameters, 'rngs': None}
    options = {
      k: make(rngs) for k, make in ARGUMENTS.items() if k in parameters
    }
    self.layer = cls(
      **options, **{'rngs': rngs} if 'rngs' in parameters else {}
    )


def leaves(module):
  return nnx.to_pure_dict(nnx.state(module))


def with_changed_mutables(state):
  """Returns the state with other statistics and counts than a new one has."""

  def change(x):
    return x + 1 if jnp.issubdtype(x.dtype, jnp.number) else x

  return state.replace_flax_mutables(jax.tree.map(change, state.flax_mutables))


class LayersTest(support.TestCase):
  def check_resumes(self, name):
    def make(seed):
      return TrainState.create(optimizers.adam(0.1), Model(name, seed))

    with self.assertNoWarnings():
      state = with_changed_mutables(support.stepped(make(0)))
      checkpoints.save(self.tmp / 'state', state)
      restored = checkpoints.restore_or_init(self.tmp / 'state', make, 1).state
      testing.assert_states_equal(restored, state)
      self.assertEqual(jax.tree.structure(restored), jax.tree.structure(state))
      checkpoints.save(self.tmp / 'model', restored.to_module())
      model = checkpoints.restore(self.tmp / 'model', Model(name, 1)).state
      testing.assert_states_equal(leaves(model), leaves(state.to_module()))

  @parameterized.parameters('SpectralNorm', 'WeightNorm')
  def test_a_layer_with_tuples_as_keys_resumes(self, name):
    self.check_resumes(name)

  @parameterized.parameters(*LAYERS)
  @pytest.mark.slow
  def test_every_layer_resumes(self, name):
    self.check_resumes(name)


class Tied(nnx.Module):
  def __init__(self, embed, head=None, kind=nnx.Param):
    self.embed = kind(jnp.full(2, embed))
    self.head = self.embed if head is None else kind(jnp.full(2, head))


class TiesTest(support.TestCase):
  def saved(self, tree):
    checkpoints.save(self.tmp / 'step', tree)
    return self.tmp / 'step'

  @parameterized.parameters(
    (Tied,),
    (lambda *values: {'m': Tied(*values)},),
    (lambda *values: Tied(*values, kind=nnx.BatchStat),),
    (lambda *values: Tied(*values, kind=lambda x: nnx.Dict(w=nnx.Param(x))),),
    (lambda *values: TrainState.create(None, Tied(*values)),),
  )
  def test_different_values_are_not_restored_into_one_variable(self, make):
    with self.assertSays('head', error=checkpoints.CheckpointError):
      checkpoints.restore(self.saved(make(5.0, 6.0)), make(0.0))

  @parameterized.parameters(5.0, np.nan)
  @pytest.mark.filterwarnings('ignore:.* is unhealthy')
  def test_equal_values_are_restored_and_stay_tied(self, value):
    model = checkpoints.restore(self.saved(Tied(value, value)), Tied(0.0)).state
    self.assertIs(model.head, model.embed)
    np.testing.assert_array_equal(model.head[...], value)

  @parameterized.parameters(('embed.*', 6), ('head.*', 5))
  def test_either_path_may_supply_the_value(self, left_out, expected):
    model = checkpoints.restore(
      self.saved(Tied(5.0, 6.0)), Tied(0.0), assignment_map=[(left_out, None)]
    ).state
    np.testing.assert_array_equal(model.embed[...], expected)

  def test_a_state_of_a_tied_module_refuses_two_values(self):
    state = TrainState.create(optimizers.sgd(0.1), Tied(0.0))
    for use in (state.replace_params, state.to_module):
      with self.assertSays('`embed` and `head` are one tied variable'):
        use(Tied(5.0, 6.0))
    self.assertEqual(state.to_module(Tied(5.0, 5.0)).head[0], 5)
