"""Runs functions on several real processes of one JAX job, on 127.0.0.1.

    def scenario(index, folder): ...   # At the top level of a test module.

    with hosts.Job(2) as job:
      results = job.run(scenario, folder)

Each result is what that process returned, as JSON, or `Raised` or `Ended`.
The processes stay for further calls, since starting them is what takes time.
They inherit the environment.
"""

import dataclasses
import importlib
import json
import os
import select
import subprocess
import sys
import tempfile
import traceback

import jax
import numpy as np

from tests import support

TIMEOUT_SECONDS = 240


@dataclasses.dataclass
class Raised:
  """The result from a process in which the function raised an exception."""

  kind: str
  message: str
  trace: str


@dataclasses.dataclass
class Ended:
  """The result from a process that exited before it answered."""

  status: int
  output: str


class Job:
  """Several processes that form one JAX job, and run functions on request."""

  def __init__(self, count, devices=1):
    address = support.free_address()
    environment = {
      **os.environ,
      'JAX_PLATFORMS': 'cpu',
      'JAX_NUM_CPU_DEVICES': str(devices),
    }
    self.processes, self._replies, self._logs = [], [], []
    for index in range(count):
      reader, writer = os.pipe()
      log = tempfile.TemporaryFile('w+')  # noqa: SIM115
      arguments = map(str, [address, count, index, writer])
      self.processes.append(
        subprocess.Popen(
          [sys.executable, '-m', 'tests.hosts', *arguments],
          cwd=support.ROOT,
          env=environment,
          stdin=subprocess.PIPE,
          stdout=log,
          stderr=log,
          pass_fds=[writer],
          text=True,
        )
      )
      os.close(writer)
      self._replies.append(os.fdopen(reader))
      self._logs.append(log)

  def start(self, function, *args):
    """Starts `function(index, *args)` in each process. Paths become strings."""
    module = sys.modules[function.__module__].__spec__.name
    call = json.dumps([module, function.__name__, args], default=os.fspath)
    for process in self.processes:
      print(call, file=process.stdin, flush=True)

  def result(self, index):
    """Waits for one process's answer to the last `start`."""
    reply = self._replies[index]
    ready, _, _ = select.select([reply], [], [], TIMEOUT_SECONDS)
    assert ready, f'Process {index} hangs:\n{self.output(index)}'
    if not (line := reply.readline()):
      return Ended(self.processes[index].wait(), self.output(index))
    answer = json.loads(line)
    return Raised(*answer['raised']) if 'raised' in answer else answer['result']

  def run(self, function, *args):
    """Runs a function in each process, and returns all the results."""
    self.start(function, *args)
    return [self.result(index) for index in range(len(self.processes))]

  def call(self, function, *args):
    """Runs a function in each process, and fails unless it returns in all."""
    results = self.run(function, *args)
    for result in results:
      assert not isinstance(result, Raised), result.trace
      assert not isinstance(result, Ended), result.output
    return results

  def output(self, index):
    return os.pread(self._logs[index].fileno(), 1 << 20, 0).decode()[-4000:]

  def close(self):
    for process, *files in zip(self.processes, self._replies, self._logs):
      process.kill()
      process.communicate()
      for file in files:
        file.close()

  def __enter__(self):
    return self

  def __exit__(self, *_):
    self.close()


def numbers(value, shape):
  return (np.arange(np.prod(shape)) % 9973 + value).astype('f').reshape(shape)


def sharded(value, spec=('x',), shape=(12, 12)):
  """Returns a global array whose elements count up from `value`."""
  mesh = jax.sharding.Mesh(jax.devices(), ('x',))
  data = numbers(value, shape)
  return jax.make_array_from_callback(
    shape, jax.NamedSharding(mesh, jax.P(*spec)), lambda index: data[index]
  )


def holds(array, expected):
  """Returns whether this host's shards have exactly a NumPy array's bits."""
  return all(
    np.asarray(shard.data).tobytes() == expected[shard.index].tobytes()
    for shard in array.addressable_shards
  )


def _serve(address, count, index, descriptor):
  """Joins the job, and then runs each call that arrives on standard input."""
  jax.distributed.initialize(
    address,
    int(count),
    int(index),
    cluster_detection_method='deactivate',
    coordinator_bind_address=address,
  )
  jax.devices()
  with os.fdopen(int(descriptor), 'w') as replies:
    for line in sys.stdin:
      module, name, args = json.loads(line)
      try:
        function = getattr(importlib.import_module(module), name)
        answer = json.dumps({'result': function(int(index), *args)})
      except BaseException as error:
        raised = [type(error).__name__, str(error), traceback.format_exc()]
        answer = json.dumps({'raised': raised})
      print(answer, file=replies, flush=True)


if __name__ == '__main__':
  _serve(*sys.argv[1:])
