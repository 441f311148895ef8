"""Static data shares a compilation only if it is known to be equal."""

import collections
import copy
import dataclasses
import functools
import os
import threading
import types
from typing import NamedTuple
from unittest import mock

from absl.testing import parameterized
import cloudpickle
from flax import linen as nn
from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests import support
from trainstate import TrainState
from trainstate import adafactor
from trainstate import optimizers
from trainstate import utils

RATE = 0.0
CONFIG = {'rate': 0.0}
ARRAY = np.zeros((), np.float32)
MODULE = types.ModuleType('config')
LOCAL = threading.local()


class Settings:
  rate = 0.0


@dataclasses.dataclass
class Mutable:
  rate: float = 0.0

  def __call__(self, x):
    return self.rate

  def method(self, x):
    return self.rate


@dataclasses.dataclass(frozen=True)
class FrozenButReadsGlobal:
  def __call__(self, x):
    return RATE


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenConfig:
  scale: float = 1.0

  @property
  def rate(self):
    return self.scale * RATE


class TupleConfig(NamedTuple):
  scale: float = 1.0

  @property
  def rate(self):
    return self.scale * RATE


class Lookup:
  def __getitem__(self, key):
    return CONFIG[key]


OBJECT = Mutable()


def set_rate(rate):
  """Changes the setting in every place that a function below reads it from."""
  global RATE
  RATE = CONFIG['rate'] = ARRAY[...] = MODULE.rate = LOCAL.rate = rate
  Settings.rate = OBJECT.rate = reads_own_attribute.rate = rate
  os.environ['TEST_RATE'] = str(rate)


def reads_global(x):
  return RATE


def reads_own_attribute(x):
  return reads_own_attribute.rate


@functools.wraps(jnp.tanh)
def looks_like_a_library_function(x):
  return RATE


def rate_of(config, x):
  return config.rate


def pure_schedule(count):
  return 0.1 * jnp.cos(count)


# Functions that read a rate which `set_rate` changes. The tests reuse each one.
READERS = {
  'global': reads_global,
  'dict': lambda x: CONFIG['rate'],
  'array': lambda x: jnp.array(ARRAY),
  'class': lambda x: Settings.rate,
  'module': lambda x: MODULE.rate,
  'environment': lambda x: float(os.environ['TEST_RATE']),
  'helper': lambda x: reads_global(x),
  'inner_function': lambda x: (lambda: RATE)(),
  'default': lambda x, config=CONFIG: config['rate'],
  'builtin_method': lambda x, get=CONFIG.get: get('rate'),
  'attribute': reads_own_attribute,
  'wraps': looks_like_a_library_function,
  'partial': functools.partial(rate_of, OBJECT),
  'callable': OBJECT,
  'method': OBJECT.method,
  'frozen_dataclass': FrozenButReadsGlobal(),
  'dataclass_property': functools.partial(rate_of, FrozenConfig()),
  'tuple_property': functools.partial(rate_of, TupleConfig()),
  'getitem': functools.partial(lambda config, x: config['rate'], Lookup()),
  'thread_local': lambda x: LOCAL.rate,
  'inside_optax': optax.join_schedules([reads_global, reads_global], [9]),
}
WRAPPERS = {
  'chain': lambda f: optimizers.chain([optax.sgd(f)]),
  'wrapper': lambda f: optimizers.OptaxWrapper(optax.sgd(f)),
  'multi': lambda f: optimizers.MultiOptimizer([('w', optimizers.sgd(f))]),
  'low_precision': lambda f: optimizers.low_precision(optimizers.sgd(f)),
  'factory_reads': lambda f: optimizers.wrap_optax_optimizer(sgd_of)(f),
}


def sgd_of(function):
  return optax.sgd(function(0))


def state_of(optimizer):
  return TrainState.create(optimizer, {'params': {'w': jnp.zeros(())}})


def jitted_step():
  step = jax.jit(lambda s: s.apply_gradient({'w': jnp.ones(())}))
  return lambda state: -float(step(state).params['w'])


class Holder(nnx.Module):
  def __init__(self, function):
    self.w, self.function = nnx.Param(jnp.ones(())), function


class AttributeDict(dict):
  def __call__(self, x):
    return self['rate']


class Queue(collections.deque):
  def __call__(self, x):
    return self[0]


class Ordered(collections.OrderedDict):
  def __call__(self, x):
    return next(iter(self))


class ListWithAttribute(list):
  def __init__(self, rate):
    self.rate = rate

  def __call__(self, x):
    return self.rate


class Slotted:
  __slots__ = ('rate',)

  def __init__(self, rate):
    self.rate = rate

  def __call__(self, x):
    return self.rate


class SlottedWithEquality(Slotted):
  def __eq__(self, other):
    return self.rate == other.rate


@dataclasses.dataclass
class WithInitVar:
  value: dataclasses.InitVar[float]

  def __post_init__(self, value):
    self._rate = value

  def __call__(self, x):
    return self._rate


def changed_in_place(rate, shared=Slotted(0.0)):  # noqa: B008
  shared.rate = rate
  return shared


# Each makes a callable object that keeps a rate in its own way.
KEEPERS = {
  'dict': lambda rate: AttributeDict(rate=rate),
  'deque': lambda rate: Queue([rate]),
  'order': lambda rate: Ordered.fromkeys([rate, 0.5, 0.25]),
  'list': ListWithAttribute,
  'slots': SlottedWithEquality,
  'slots_in_place': changed_in_place,
  'init_var': WithInitVar,
}


class Dense(nn.Dense):
  """A Linen module of the user's."""


class SweepTest(support.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(mock.patch.dict(os.environ))

  def check_sweep(self, make_optimizer):
    step = jitted_step()
    for rate in (0.5, 0.25, 0.5):
      set_rate(rate)
      self.assertEqual(step(state_of(make_optimizer())), rate)

  @parameterized.parameters(*READERS)
  def test_each_state_steps_at_the_rate_that_its_schedule_reads(self, name):
    self.check_sweep(lambda: optimizers.sgd(READERS[name]))

  @parameterized.product(wrapper=list(WRAPPERS), name=['dict', 'environment'])
  def test_wrapped_schedule_steps_at_the_rate_it_reads(self, wrapper, name):
    self.check_sweep(lambda: WRAPPERS[wrapper](READERS[name]))

  def test_a_setting_may_change_between_building_and_stepping(self):
    set_rate(0.5)
    step = jitted_step()
    first, second = (state_of(optimizers.sgd(reads_global)) for _ in range(2))
    set_rate(0.25)
    self.assertEqual(step(first), 0.25)
    set_rate(0.5)
    self.assertEqual(step(second), 0.5)

  @parameterized.parameters(*READERS)
  def test_each_module_computes_with_and_keeps_its_own_function(self, name):
    call = jax.jit(lambda s: (s, s.to_module().function(0)))
    for rate in (0.5, 0.25):
      set_rate(rate)
      model = Holder(lambda x, read=READERS[name]: read(x))
      state, result = call(TrainState.create(None, model))
      self.assertEqual(result, rate)
      self.assertIs(state.to_module().function, model.function)

  @parameterized.parameters(*KEEPERS)
  def test_objects_with_different_settings_compile_separately(self, name):
    step, call = jitted_step(), jax.jit(lambda s: s.to_module().function(0))
    for rate in (0.5, 0.25):
      keeper = KEEPERS[name](rate)
      self.assertEqual(step(state_of(optimizers.sgd(keeper))), rate)
      self.assertEqual(call(TrainState.create(None, Holder(keeper))), rate)

  def test_a_config_that_a_module_holds_may_change_in_place(self):
    call = jax.jit(lambda s: s.to_module().function.rate)
    for rate in (0.5, 0.25):
      set_rate(rate)
      self.assertEqual(call(TrainState.create(None, Holder(OBJECT))), rate)


def linear(**options):
  return nnx.Linear(2, 2, rngs=nnx.Rngs(0), **options)


class SharingTest(support.TestCase):
  def assert_shared(self, make_state):
    traces = []
    step = jax.jit(lambda s: traces.append(1) or s.apply_gradient(s.params))
    for _ in range(2):
      step(step(make_state()))
    self.assertLen(traces, 1)

  @parameterized.parameters(
    (lambda: optax.linear_schedule(1.0, 0.0, 9),),
    (lambda: optax.warmup_cosine_decay_schedule(0.0, 1.0, 2, 9),),
    (lambda: optax.piecewise_constant_schedule(1.0, {3: 0.5}),),
    (lambda: optax.cosine_onecycle_schedule(9, 1.0),),
    (lambda: optax.exponential_decay(1.0, 9, 0.5, end_value=0.1),),
    (lambda: utils.create_learning_rate_scheduler(warmup_steps=3),),
    (lambda: lambda count: 0.1 / jnp.sqrt(1 + count),),
    (lambda: pure_schedule,),
    (lambda: reads_global,),
    (lambda: functools.partial(rate_of, FrozenConfig(0.5)),),
    (lambda: functools.partial(rate_of, TupleConfig(0.5)),),
    (lambda: jnp.array(0.1),),
  )
  def test_schedules_from_the_same_arguments_compile_once(self, make):
    self.assert_shared(lambda: state_of(optimizers.sgd(make())))

  @parameterized.parameters(
    (lambda: optimizers.chain([optax.clip(1.0), optax.adamw(0.1)]),),
    (lambda: optimizers.wrap_optax_optimizer(sgd_of)(pure_schedule),),
    (lambda: optimizers.low_precision(optimizers.adam(0.1)),),
    (lambda: optimizers.MultiOptimizer([('.*', adafactor.Adafactor(0.1))]),),
  )
  def test_optimizers_from_the_same_arguments_compile_once(self, make):
    self.assert_shared(lambda: support.make_state(make()))

  def test_the_same_transformation_compiles_once_whatever_it_reads(self):
    MODULE.rate = 0.5
    tx = optax.sgd(READERS['module'])
    self.assert_shared(lambda: state_of(optimizers.OptaxWrapper(tx)))

  @parameterized.parameters(
    (linear,),
    (lambda: linear(kernel_init=nnx.initializers.normal(0.1)),),
    (lambda: Holder(nnx.initializers.variance_scaling(1, 'fan_in', 'normal')),),
    (lambda: Holder(nnx.with_partitioning(nnx.initializers.zeros, (None,))),),
    (lambda: Holder(functools.partial(nnx.gelu, approximate=False)),),
    (lambda: Holder(lambda x: nnx.relu(x) * np.pi + pure_schedule(x)),),
    (lambda: Holder(Mutable(0.5)),),
    (lambda: Holder(AttributeDict(rate=0.5)),),
    (lambda: Holder(Dense(2)),),
  )
  def test_modules_from_the_same_arguments_compile_once(self, make):
    self.assert_shared(lambda: TrainState.create(optimizers.sgd(0.1), make()))

  @parameterized.parameters((1, 1.0), (1, True), (0.0, -0.0), ((1,), [1]))
  def test_captured_values_of_another_type_or_sign_are_unequal(self, a, b):
    def optimizer(value):
      return optimizers.sgd(lambda count: value)

    self.assertEqual(optimizer(a), optimizer(a))
    self.assertNotEqual(optimizer(a), optimizer(b))

  def test_copies_and_pickles_equal_their_original(self):
    state = TrainState.create(optimizers.adam(0.1), linear())
    for other in (
      copy.deepcopy(state),
      cloudpickle.loads(cloudpickle.dumps(state)),
    ):
      self.assertEqual(jax.tree.structure(other), jax.tree.structure(state))


class ImpureNumpyTest(support.TestCase):
  def test_schedule_that_loads_a_file_gets_its_current_contents(self):
    step, path = jitted_step(), str(self.tmp / 'rate.npy')
    for rate in (0.5, 0.25):
      np.save(path, np.float32(rate))
      state = state_of(optimizers.sgd(lambda _: np.load(path)))
      self.assertEqual(step(state), rate)


class MultiStepsTest(support.TestCase):
  def test_states_share_a_compilation_only_if_the_arguments_are_equal(self):
    def structure(rate=0.1, every=2, **options):
      multi_steps = optax.MultiSteps(optax.adam(rate), every, **options)
      return jax.tree.structure(state_of(optimizers.OptaxWrapper(multi_steps)))

    self.assertEqual(structure(), structure())
    self.assertNotEqual(structure(), structure(rate=0.2))
    self.assertNotEqual(structure(), structure(every=3))
    self.assertNotEqual(structure(), structure(use_grad_mean=False))
    self.assertNotEqual(
      *[structure(every=lambda _: CONFIG['rate']) for _ in range(2)]
    )
