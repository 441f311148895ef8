"""Turns a case into a training program, written as a user would write it.

Each model's loss is linear in its parameters, so that the gradient is the batch
on every mesh, and rounding errors do not grow from step to step. Each model
also keeps the sum of the batches' `value` in a mutable variable.
"""

import contextlib
import functools
from typing import Any

from flax import linen as nn
from flax import nnx
from flax import struct
import jax
import jax.numpy as jnp

from tests import support
from tests.generative import cases
from tests.generative import plain_optax
import trainstate
from trainstate import checkpoints
from trainstate import extras
from trainstate import optimizers
from trainstate import partitioning

RULES = (('batch', 'data'), ('embed', 'data'), ('mlp', 'model'))


def _loss(params, batch):
  return sum(jnp.sum(x * batch[path]) for path, x in params.items())


def _boxed(path, value):
  return nn.LogicallyPartitioned(jnp.asarray(value), cases.PARAMS[path][1])


class _LinenLayer(nn.Module):
  @nn.compact
  def __call__(self, initial=None):
    params = {}
    for path in cases.PARAMS:
      layer, name = path.split('/')
      if layer == self.name and initial:
        self.put_variable('params', name, _boxed(path, initial[path]))
      elif layer == self.name:
        params[path] = self.get_variable('params', name)
    return params


class _LinenModel(nn.Module):
  @nn.compact
  def __call__(self, batch, initial=None):
    total = self.variable('batch_stats', 'total', jnp.zeros, ())
    body, head = _LinenLayer(name='body'), _LinenLayer(name='head')
    params = body(initial) | head(initial)
    if self.is_initializing():
      return None
    total.value += batch['value']
    return _loss(params, batch)


class _NnxModel(nnx.Module):
  def __init__(self, initial):
    self.body, self.head = nnx.Dict(), nnx.Dict()
    for path, value in initial.items():
      layer, name = path.split('/')
      axes = cases.PARAMS[path][1]
      with nnx.use_eager_sharding(False):
        param = nnx.Param(jnp.asarray(value), out_sharding=axes)
      setattr(getattr(self, layer), name, param)
    self.total = nnx.BatchStat(jnp.zeros(()))
    self.rngs = nnx.Rngs(0)

  def __call__(self, batch):
    self.rngs()
    self.total[...] += batch['value']
    params = nnx.to_pure_dict(nnx.state(self, nnx.Param))
    return _loss(support.flat(params), batch)


def _model(kind, initial):
  if kind == 'nnx':
    return _NnxModel(initial)
  if kind == 'linen':
    return _LinenModel().init(jax.random.key(0), None, initial)
  params = support.nested(
    {path: _boxed(path, x) for path, x in initial.items()}
  )
  return {'params': params, 'batch_stats': {'total': jnp.zeros(())}}


def _gradients(kind, state, batch):
  """Returns the gradients, and the mutable variables after the step."""
  if kind == 'nnx':
    model = state.to_module()
    return nnx.grad(lambda model: model(batch))(model), model

  def loss(params):
    if kind == 'linen':
      variables = state.variables(params)
      return _LinenModel().apply(variables, batch, mutable='batch_stats')
    total = state.flax_mutables['batch_stats']['total'] + batch['value']
    mutables = {'batch_stats': {'total': total}}
    return _loss(support.flat(params), batch), mutables

  return jax.grad(loss, has_aux=True)(state.params)


class _Agent(struct.PyTreeNode):
  learner: Any
  frames: Any


#: How to put a state and a counter into a container, and take them out again.
_CONTAINERS = {
  None: (lambda state, _: state, lambda state: (state, 0)),
  'tuple': (lambda state, n: (n, state), lambda pair: pair[::-1]),
  'dataclass': (_Agent, lambda agent: (agent.learner, agent.frames)),
  'dict': (lambda state, n: {'z': state, 'a': n}, lambda x: (x['z'], x['a'])),
}


def _member(case, member):
  if member.name in cases.COMMON and not member.is_wrapped:
    return getattr(optimizers, member.name)(cases.RATE)
  mask_of = nnx.State if case.model == 'nnx' else dict
  return optimizers.OptaxWrapper(member.transformation(mask_of))


def optimizer(case):
  """Returns the case's optimizer, which all its programs share."""
  members = [(x.pattern, _member(case, x)) for x in case.members]
  result = members[0][1]
  if case.joined_by == 'MultiOptimizer':
    clip = plain_optax.JOINT_CLIP if case.joint_clip else None
    result = optimizers.MultiOptimizer(members, clip_by_global_norm=clip)
  if case.low_precision:
    result = optimizers.low_precision(result, **case.low_precision)
  return result


def state_in(case, tree):
  return _CONTAINERS[case.container][1](tree)[0]


class Program:
  """Creates, steps and restores the state of a case in one layout."""

  def __init__(self, case, optimizer_def, layout):
    self._case, self._optimizer_def = case, optimizer_def
    self._pack, self._unpack = _CONTAINERS[case.container]
    self._mesh = self._partitioner = self._compiled = None
    kind = jax.sharding.AxisType['Explicit' if layout.explicit else 'Auto']
    mesh = jax.make_mesh(layout.mesh, ('data', 'model'), axis_types=(kind,) * 2)
    if layout.placed_by == 'set_mesh':
      self._mesh = mesh
    elif layout.placed_by == 'partitioner':
      self._partitioner = partitioning.PjitPartitioner(
        mesh=mesh,
        logical_axis_rules=RULES,
        explicit=layout.explicit,
        shard_optimizer_state=layout.zero,
        offload_optimizer_state=layout.offload,
      )

  @contextlib.contextmanager
  def context(self):
    if self._mesh is None:
      yield
    else:
      with jax.set_mesh(self._mesh), nnx.logical_axis_rules(RULES):
        yield

  def _make(self):
    case = self._case
    model = _model(case.model, case.initial_params())
    params = trainstate.TrainState.create(None, model).params
    makers = {
      'ema': functools.partial(
        extras.Ema.create, params, plain_optax.EMA_DECAY
      ),
      'statistics': functools.partial(extras.Statistics.create, params),
      'guard': extras.Guard.create,
    }
    state = trainstate.TrainState.create(
      self._optimizer_def,
      model,
      extras={name: makers[name]() for name in case.extras if name in makers},
      wrt=case.members[0].pattern if case.joined_by == 'wrt' else None,
    )
    return self._pack(state, jnp.zeros((), jnp.int32))

  def _step(self, tree, batch):
    state, count = self._unpack(tree)
    grads, mutables = _gradients(self._case.model, state, batch)
    options = {'flax_mutables': mutables, 'value': batch['value']}
    if 'finite' in self._case.extras:
      options['finite'] = jnp.isfinite(batch['value'])
    if self._case.extras:
      state = extras.apply_gradient(state, grads, **options)
    else:
      state = state.apply_gradient(grads, **options)
    return self._pack(state, count + 1)

  def restore_or_init(self, folder):
    with self.context():
      return checkpoints.restore_or_init(
        folder, self._make, partitioner=self._partitioner
      ).state

  def restore(self, folder):
    with self.context():
      if self._partitioner:
        target = self._partitioner.abstract_init(self._make)
      else:
        target = self._make()
      return checkpoints.restore(folder, target).state

  def through_state_dict(self, tree):
    state, count = self._unpack(tree)
    blank = jax.eval_shape(lambda: state)
    return self._pack(blank.restore_state(state.state_dict()), count)

  def train(self, tree, start, stop):
    """Takes the steps from `start` up to `stop`, and donates `tree`."""
    if self._compiled is None and self._partitioner:
      axes = self._partitioner.get_mesh_axes(tree)
      self._compiled = self._partitioner.partition(
        self._step, (axes, None), axes, donate_argnums=0
      )
    elif self._compiled is None:
      self._compiled = jax.jit(self._step, donate_argnums=0)
    with self.context():
      for step in range(start, stop):
        tree = self._compiled(tree, self._case.batch(step))
    return tree
