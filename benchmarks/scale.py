"""Measures checkpoints at a pod's scale, on real and on simulated hosts."""

import pathlib
import shutil
import signal
import statistics
import tempfile
import time
import tracemalloc
from typing import Any

import jax
from jax.experimental import multihost_utils
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy

from benchmarks import pod
from benchmarks import states
from benchmarks import timing
from tests import hosts
from trainstate import checkpoints
from trainstate import partitioning
from trainstate.checkpoints._storage import _hosts

HOSTS, LEAVES, SHAPE = 4, 16, (2048, 1024)
NBYTES = LEAVES * SHAPE[0] * SHAPE[1] * 4


def _io(field: str) -> int:
  lines = pathlib.Path('/proc/self/io').read_text().splitlines()
  return int(dict(line.split(': ') for line in lines)[field])


def _arrays() -> dict[str, np.ndarray]:
  rng = np.random.default_rng(0)
  return {f'w{i}': rng.random(SHAPE, np.float32) for i in range(LEAVES)}


def _state(*spec: str | None) -> dict[str, jax.Array]:
  sharding = hosts.sharded(0, spec).sharding
  return {
    name: jax.make_array_from_callback(SHAPE, sharding, x.__getitem__)
    for name, x in _arrays().items()
  }


def saves(index: int, folder: str) -> dict[str, Any]:
  """Times saves of a replicated state, against Orbax's replica-parallel one."""
  state, written, numbers = _state(), {}, iter(range(1000))
  handler = ocp.type_handlers.ArrayHandler(use_replica_parallel=True)
  registry = ocp.type_handlers.create_type_handler_registry(
    (jax.Array, handler)
  )
  orbax = ocp.Checkpointer(
    ocp.PyTreeCheckpointHandler(type_handler_registry=registry)
  )

  def timed(name: str, save: Any) -> float:
    path, before = f'{folder}/{next(numbers)}', _io('wchar')
    multihost_utils.sync_global_devices(path)
    seconds = timing.seconds(lambda: save(path, state))
    written[name] = _io('wchar') - before
    if index == 0:
      shutil.rmtree(path, ignore_errors=True)
    return seconds

  rivals = {
    'ours': checkpoints.save,
    'Orbax': orbax.save,
    'check': lambda _, tree: partitioning.check_replicas(tree),
  }
  times = timing.in_turn(
    {k: lambda k=k: timed(k, rivals[k]) for k in rivals}, 7
  )
  return {'times': times, 'written': written}


def reads(index: int, folder: str) -> dict[str, int]:
  """Returns the bytes that this host reads for each way of restoring."""
  checkpoints.save(f'{folder}/rows', _state('x'))
  counts = {}
  for path in ('rows', 'model.safetensors'):
    for name, spec in (('replicas', ()), ('columns', (None, 'x'))):
      target = _state(*spec)
      for _ in range(2):  # The first also reads what compiling imports.
        before = _io('rchar')
        checkpoints.restore(f'{folder}/{path}', target)
      counts[f'{path} into {name}'] = _io('rchar') - before
  return counts


def message_seconds(index: int) -> float:
  """Returns the seconds that host 0 takes to fetch another host's message."""
  client = _hosts.client()
  client.key_value_set(f'benchmark/{index}', 'x' * 200)
  if index:
    return 0
  fetch = lambda: client.blocking_key_value_get('benchmark/1', 10_000)  # noqa: E731
  return statistics.median(timing.seconds(fetch, False) for _ in range(500))


def real_processes(folder: pathlib.Path) -> float:
  print(f'{HOSTS} real processes, {NBYTES >> 20} MiB:')
  safetensors.numpy.save_file(_arrays(), folder / 'model.safetensors')
  with hosts.Job(HOSTS) as job:
    results = job.call(saves, folder)
    for name in ('ours', 'Orbax'):
      most = max(x['written'][name] for x in results) / (NBYTES / HOSTS)
      print(
        f"  the busiest host's writes over an even share, {name}: {most:.2f}"
      )
    times = results[0]['times']
    timing.report('  save: Orbax / ours', times['Orbax'], times['ours'])
    timing.report('  check_replicas / save', times['check'], times['ours'])
    counts = job.call(reads, folder)
    for name in counts[0]:
      print(
        f'  read by all, {name}: {sum(x[name] for x in counts) / NBYTES:.3f}'
      )
    return job.call(message_seconds)[0]


def unstacking(folder: pathlib.Path) -> None:
  stack = hosts.numbers(0, (512, 24, 1024))
  checkpoints.save(folder, {'layers': stack})
  layer = jax.ShapeDtypeStruct((512, 1024), np.float32)
  before = _io('rchar')
  checkpoints.restore(
    folder,
    {f'layer_{i}': layer for i in range(24)},
    transforms=[checkpoints.unstack('layer_{i}', 'layers', axis=1)],
  )
  print(
    f'  read by unstack(axis=1): {(_io("rchar") - before) / stack.nbytes:.3f}'
  )


def odd_sizes(folder: pathlib.Path) -> None:
  """Times round trips of arrays whose sizes are not round numbers."""

  def round_trip(table: jax.Array) -> float:
    shutil.rmtree(folder, ignore_errors=True)

    def work() -> None:
      checkpoints.save(folder, [table])
      jax.block_until_ready(checkpoints.restore(folder, [table]).state)

    return timing.seconds(work)

  # 50261 is prime. With two devices, the odd size is that of each shard.
  for devices in (1, 2):
    sharding = jax.NamedSharding(
      jax.sharding.Mesh(jax.devices()[:devices], ('x',)), jax.P('x')
    )
    tables = {
      str(rows): jax.device_put(
        hosts.numbers(0, (rows * devices, 768 // devices)), sharding
      )
      for rows in (50304, 50257, 50261)
    }
    times = timing.in_turn(
      {k: lambda x=x: round_trip(x) for k, x in tables.items()}, 7
    )
    for rows in ('50257', '50261'):
      timing.report(
        f'  {devices} x {rows} rows / 50304, saved and loaded',
        times[rows],
        times['50304'],
      )


def preemption_and_memory(folder: pathlib.Path) -> None:
  state = states.random_like(states.t5_small())
  with checkpoints.CheckpointManager(folder, every_steps=1) as manager:
    manager.save(1, state)
    manager.wait()
    signal.raise_signal(signal.SIGTERM)
    before = _io('rchar')
    assert manager.save_if_preempted(1, state)
    print(
      f'  read by save_if_preempted at a saved step: {_io("rchar") - before} B'
    )
  # On CPU a device's array needs no copy, so a NumPy state stands in.
  arrays = _arrays()
  for step, limit in enumerate((None, 32 << 20), 2):
    tracemalloc.start()
    with checkpoints.CheckpointManager(folder, max_host_bytes=limit) as manager:
      began = time.perf_counter()
      manager.save(step, arrays)
      blocked = time.perf_counter() - began
    print(
      f'  a save of {NBYTES >> 20} MiB with max_host_bytes={limit}: peak '
      f'{tracemalloc.get_traced_memory()[1] >> 20} MiB, blocked {blocked:.2f} s'
    )
    tracemalloc.stop()


def main() -> None:
  jax.config.update('jax_num_cpu_devices', 2)
  with tempfile.TemporaryDirectory() as temporary:
    root = pathlib.Path(temporary)
    message = real_processes(root)
    print('One real process:')
    for measure in (unstacking, odd_sizes, preemption_and_memory):
      measure(root / measure.__name__)
    print('Simulated hosts, with the real layout, index and commit code:')
    for count in (64, 256, 1024):
      pod.trillion(root / f'pod{count}', count, message)
    pod.huge_leaf(root / 'huge')


if __name__ == '__main__':
  main()
