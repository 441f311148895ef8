"""What the tests share: a small model, reference data and subprocesses."""

import atexit
import contextlib
import functools
import io
import json
import os
import pathlib
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
import textwrap
import time
import unittest
import warnings

from absl.testing import parameterized
from flax import linen as nn
from flax import traverse_util
from flax.linen import partitioning as flax_partitioning
import jax
import jax.numpy as jnp
import numpy as np

import trainstate
from trainstate import optimizers
from trainstate import partitioning

ROOT = pathlib.Path(__file__).parent.parent
DATA = ROOT / 'tests' / 'data'


class TestCase(parameterized.TestCase):
  @functools.cached_property
  def tmp(self):
    return pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

  @contextlib.contextmanager
  def assertSays(self, *parts, error=ValueError):
    """Asserts that the block raises an error whose message has each part."""
    with self.assertRaises(error) as caught:
      yield caught
    for part in parts:
      self.assertIn(part, str(caught.exception))

  @contextlib.contextmanager
  def assertNoWarnings(self):
    """Turns each `UserWarning` in the block into an error."""
    with warnings.catch_warnings():
      warnings.simplefilter('error', UserWarning)
      yield

  @contextlib.contextmanager
  def assertQuiet(self):
    """Makes warnings errors, and also fails if a warning is logged."""
    with self.assertNoWarnings(), self.assertNoLogs('absl', 'WARNING'):
      yield


@functools.cache
def reference():
  """Unpacks T5X's recorded outputs, and returns their folder."""
  folder = tempfile.mkdtemp()
  atexit.register(shutil.rmtree, folder)
  with tarfile.open(DATA / 't5x_reference.tar.xz') as archive:
    archive.extractall(folder, filter='data')
  return pathlib.Path(folder)


def reference_json(name):
  return json.loads((reference() / name).read_text())


def reference_arrays(name, prefix=''):
  with np.load(reference() / name) as file:
    return {
      k.removeprefix(prefix): file[k] for k in file if k.startswith(prefix)
    }


def flat(tree):
  return traverse_util.flatten_dict(tree, sep='/')


def nested(leaves):
  return traverse_util.unflatten_dict(leaves, sep='/')


def axes_collection(names):
  """Builds a `params_axes` collection from `{path: axis names}`."""
  metadata = flax_partitioning.AxisMetadata
  return nested({f'{k}_axes': metadata(tuple(v)) for k, v in names.items()})


def variables(specs, seed=0):
  """Returns random Linen variables from `{path: (shape, axis names)}`."""
  rng = np.random.default_rng(seed)
  params = {
    k: jnp.asarray(rng.normal(size=v[0]), 'float32') for k, v in specs.items()
  }
  names = {k: v[1] for k, v in specs.items()}
  return {'params': nested(params), 'params_axes': axes_collection(names)}


SPECS = {
  'embed/embedding': ((16, 8), ('vocab', 'embed')),
  'mlp/kernel': ((8, 24), ('embed', 'mlp')),
  'mlp/bias': ((24,), ('mlp',)),
}


def make_state(optimizer=None, specs=SPECS, seed=0):
  optimizer = optimizer or optimizers.adam(0.1)
  return trainstate.TrainState.create(optimizer, variables(specs, seed))


@jax.jit
def stepped(state):
  """Returns the state after one step, so that its slots are not all zeros."""
  return state.apply_gradient(jax.tree.map(jnp.sin, state.params))


def partitioner(data, model, **options):
  devices = np.reshape(jax.devices()[: data * model], (data, model))
  mesh = jax.sharding.Mesh(devices, ('data', 'model'))
  return partitioning.PjitPartitioner(mesh=mesh, **options)


def abstract(tree):
  return jax.eval_shape(lambda: tree)


def device_bytes(tree):
  """Returns the bytes that a tree's arrays take on one device."""
  return sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(tree))


class Position:
  """A stand-in for a data iterator, which holds only its position."""

  def __init__(self, value=None):
    self.value = value

  def get_state(self):
    return self.value

  def set_state(self, value):
    self.value = value


class Mlp(nn.Module):
  """A small model that names its axes in `params_axes`, or with boxes."""

  boxes: bool = False

  @nn.compact
  def __call__(self, x):
    def param(name, shape, axes):
      init = nn.initializers.lecun_normal()
      if self.boxes:
        return self.param(name, nn.with_logical_partitioning(init, axes), shape)
      return flax_partitioning.param_with_axes(name, init, shape, axes=axes)

    hidden = nn.relu(x @ param('wi', (8, 16), ('embed', 'mlp')))
    return hidden @ param('wo', (16, 8), ('mlp', 'embed'))


def start(*args, devices=8, cwd=None, **variables):
  """Starts Python in a new process, with its output piped."""
  environment = {
    **os.environ,
    **variables,
    'JAX_NUM_CPU_DEVICES': str(devices),
    'PYTHONPATH': os.pathsep.join(
      [str(ROOT), os.environ.get('PYTHONPATH', '')]
    ),
  }
  return subprocess.Popen(
    [sys.executable, *map(str, args)],
    env=environment,
    stdout=subprocess.PIPE,
    stderr=subprocess.STDOUT,
    text=True,
    cwd=cwd,
  )


def start_script(code, *args, **options):
  return start('-c', textwrap.dedent(code), *args, **options)


def finish_quietly(*args, **options):
  """Runs Python with warnings as errors, and fails if one is even printed."""
  output = finish(start('-W', 'error::UserWarning', *args, **options))
  assert not re.search('UserWarning|^(WARNING|ERROR):absl', output, re.M), (
    output
  )
  return output


def finish(process, status=0):
  """Waits for a process, checks its exit status, and returns its output."""
  try:
    output, _ = process.communicate(timeout=240)
  finally:
    process.kill()
  assert process.returncode == status, f'Exit {process.returncode}:\n{output}'
  return output


def wait_for(condition, process):
  """Waits until `condition()` holds, and fails if the process ends first."""
  deadline = time.monotonic() + 240
  while not condition():
    assert process.poll() is None, process.stdout.read()
    assert time.monotonic() < deadline
    time.sleep(0.002)


def free_address():
  """Returns a loopback address with a port that is not in use."""
  with socket.socket() as listener:
    listener.bind(('127.0.0.1', 0))
    return f'127.0.0.1:{listener.getsockname()[1]}'


def run_cli(*args):
  """Runs a command in this process, and returns its status and output."""
  from trainstate import cli

  output = io.StringIO()
  with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
    status = cli.main([str(arg) for arg in args])
  return status, output.getvalue()


def bytes_read():
  """Returns the number of bytes that this process has read so far."""
  counters = pathlib.Path('/proc/self/io')
  if not counters.exists():
    raise unittest.SkipTest('Counting reads needs Linux.')
  return int(counters.read_text().split()[1])
