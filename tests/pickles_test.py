"""Pickles that a release wrote still load, although modules have moved."""

import pickle

import cloudpickle
from flax import linen as nn
from flax import nnx
import jax
import jax.numpy as jnp

from tests import support
import trainstate
from trainstate import optimizers
from trainstate import testing

# Today's modules, and the names that released pickles have for them.
RELEASED_NAMES = {
  b'trainstate._flax._axes': b'trainstate._axes',
  b'trainstate._flax._module': b'trainstate._module',
  b'trainstate._state._node': b'trainstate._state_node',
  b'trainstate._tree._serialization': b'trainstate._serialization',
}


def as_released(value):
  """Pickles `value` as text, with the module names that the releases had."""
  data = cloudpickle.dumps(value, protocol=2)
  for name, released in RELEASED_NAMES.items():
    data = data.replace(b'c' + name + b'\n', b'c' + released + b'\n')
  return data


class PicklesTest(support.TestCase):
  def test_state_of_an_nnx_module_loads_in_a_new_process(self):
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    data = as_released(trainstate.TrainState.create(optimizers.adam(1), model))
    self.assertIn(b'trainstate._module\nGraph', data)
    (self.tmp / 'state').write_bytes(data)
    code = f"""
      import pickle
      state = pickle.load(open('{self.tmp}/state', 'rb'))
      print(state.apply_gradient(state.params).to_module().kernel.shape)
    """
    self.assertIn('(2, 3)', support.finish(support.start_script(code)))

  def test_state_with_axis_names_loads(self):
    init = nn.with_logical_partitioning(nn.initializers.ones, ('embed', 'mlp'))
    model = nn.Dense(3, kernel_init=init)
    variables = model.init(jax.random.key(0), jnp.ones(2))
    state = trainstate.TrainState.create(optimizers.adam(1), variables)
    loaded = pickle.loads(as_released(state))
    testing.assert_states_equal(loaded, state)
    self.assertEqual(loaded.params_axes, state.params_axes)

  def test_unused_loads_as_the_same_object(self):
    data = as_released(trainstate.UNUSED)
    self.assertIn(b'trainstate._serialization\n', data)
    self.assertIs(pickle.loads(data), trainstate.UNUSED)
