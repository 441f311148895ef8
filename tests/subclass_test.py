"""Subclasses of `TrainState`, at run time and under mypy."""

import abc
import pickle
import re
import subprocess
import sys
from typing import ClassVar

from absl.testing import parameterized
import cloudpickle
from flax import linen as nn
from flax import struct
import jax
import jax.numpy as jnp
import pytest

from tests import support
from trainstate import FlaxOptimTrainState
from trainstate import TrainState
from trainstate import checkpoints
from trainstate import optimizers

VARIABLES = {'params': {'w': jnp.ones(2)}}


class Agent(TrainState):
  epsilon: float = 0.5
  name: str = struct.field(pytree_node=False, default='agent')

  def apply_gradient(self, grads, **options):
    state = super().apply_gradient(grads, **options)
    return state.replace(epsilon=self.epsilon / 2)


@struct.dataclass
class Decorated(TrainState):
  epsilon: float = 0.5


class WithTarget(TrainState, kw_only=True):
  epsilon: float


class Required(TrainState):
  count: ClassVar[int]
  name: str = struct.field(pytree_node=False, default='agent')
  epsilon: float


class RequiredField(FlaxOptimTrainState):
  epsilon: float = struct.field(pytree_node=True)


class Grandchild(Agent):
  pass


class SubclassTest(support.TestCase):
  @parameterized.parameters(
    Agent, Decorated, WithTarget, Required, RequiredField, Grandchild
  )
  def test_a_subclass_is_created_stepped_and_restored(self, cls):
    def make(epsilon):
      return cls.create(optimizers.sgd(0.1), VARIABLES, epsilon=epsilon)

    state = support.stepped(make(0.25))
    self.assertEqual(state.epsilon, 0.125 if issubclass(cls, Agent) else 0.25)
    checkpoints.save(self.tmp / 'step', state)
    for restored in (
      checkpoints.restore(self.tmp / 'step', make(1.0)).state,
      checkpoints.restore_or_init(self.tmp / 'step', make, 1.0).state,
      pickle.loads(cloudpickle.dumps(state)),
    ):
      self.assertIs(type(restored), cls)
      self.assertEqual((restored.step, restored.epsilon), (1, state.epsilon))

  def test_a_field_that_mirrors_the_parameters_is_sharded_like_them(self):
    class Learner(TrainState):
      target_params: dict

    def make():
      kernel = nn.LogicallyPartitioned(jnp.ones((4, 8)), ('embed', 'mlp'))
      return Learner.create(
        optimizers.sgd(0.1),
        {'params': {'w': kernel}},
        target_params={'w': jnp.ones((4, 8))},
      )

    state = support.partitioner(4, 2).init(make)
    self.assertIs(type(state), Learner)
    self.assertFalse(state.params['w'].is_fully_replicated)
    self.assertEqual(
      state.target_params['w'].sharding, state.params['w'].sharding
    )

  def test_class_with_its_own_storage_inherits_only_the_interface(self):
    class Plain(TrainState):
      def __init__(self):
        self.params = 1

    class Node(TrainState, struct.PyTreeNode):
      weights: int

    class Abstract(TrainState):
      @abc.abstractmethod
      def act(self): ...

    for cls in (Plain, Node, Abstract):
      self.assertFalse(issubclass(cls, FlaxOptimTrainState))
    self.assertEqual(Plain().params, 1)
    self.assertEqual(jax.tree.leaves(Node(2)), [2])


PROGRAM = """
from typing import assert_type
from trainstate import FlaxOptimTrainState, InferenceState, TrainState
from trainstate import checkpoints, extras, optimizers

class Agent(TrainState):
  epsilon: float = 0.1

class Learner(TrainState):
  target_params: dict

class Critic(FlaxOptimTrainState):
  tau: float = 0.1

sgd, variables = optimizers.sgd(0.1), {'params': {'w': 1.0}}
assert_type(TrainState.create(sgd, variables), FlaxOptimTrainState)
assert_type(TrainState.create(None, variables), InferenceState)
assert_type(Critic.create(sgd, variables), Critic)
agent = assert_type(Agent.create(sgd, variables, epsilon=0.2), Agent)
assert_type(agent.apply_gradient(agent.params).replace(epsilon=0), Agent)
assert_type(extras.apply_gradient(agent, agent.params).epsilon, float)
assert_type(agent.for_inference(), InferenceState)
extras.step_rng(agent.replace_extras(n=agent.extras['n']))
assert_type(checkpoints.restore('run', agent).state, Agent)
resumed = checkpoints.restore_or_init('run', lambda: agent, cast=True)
assert_type(resumed.state, Agent)
manager = checkpoints.CheckpointManager('run')
assert_type(manager.restore(agent, step=1, allow_missing='a').state, Agent)
manager.maybe_save(1, agent, metrics=lambda: {'loss': 1.0})

def t5x(old: checkpoints.Checkpointer) -> None:
  old.restore(allow_unused='a')
  old.restore(allow_unusd='a')  # Wrong.

TrainState.create(sgd, variables, extra={})  # Wrong.
agent.epsilom  # Wrong.
checkpoints.restore('run', agent, param_only=True)  # Wrong.
checkpoints.restore_or_init('run', lambda: agent, param_only=True)  # Wrong.
checkpoints.restore_or_init('run', lambda: agent, cast='yes')  # Wrong.
checkpoints.follow('run', agent, step=1)  # Wrong.
checkpoints.average(['run'], agent, casts=True)  # Wrong.
manager.restore(agent, alow_missing='a')  # Wrong.
manager.maybe_save(1, agent, metric={})  # Wrong.
manager.save_if_preempted(1, agent, metric={})  # Wrong.
extras.loss_scale(grow_interval=1)  # Wrong.
"""


class TypesTest(support.TestCase):
  @pytest.mark.slow
  def test_mypy_knows_the_classes_and_rejects_misspelt_options(self):
    program = self.tmp / 'program.py'
    program.write_text(PROGRAM)
    output = subprocess.run(
      [sys.executable, '-m', 'mypy', '--follow-imports=silent', program],
      cwd=support.ROOT,
      capture_output=True,
      text=True,
    )
    found = re.findall(r'program.py:(\d+): error', output.stdout)
    lines = enumerate(PROGRAM.splitlines(), 1)
    self.assertEqual(
      set(map(int, found)),
      {n for n, line in lines if line.endswith('# Wrong.')},
      output.stdout + output.stderr,
    )
