"""Runs the first host's part of a pod's save, and simulates the others."""

import json
import math
import os
import pathlib
import time

from etils import epath
import numpy as np

from trainstate.checkpoints._core import _leaves
from trainstate.checkpoints._core import _regions
from trainstate.checkpoints._formats.native import chunks
from trainstate.checkpoints._formats.native import layout
from trainstate.checkpoints._formats.native import manifest
from trainstate.checkpoints._formats.native import step_folder
from trainstate.checkpoints._formats.native import writer
from trainstate.checkpoints._restore import _read
from trainstate.checkpoints._save import _header
from trainstate.checkpoints._save import _snapshot
from trainstate.checkpoints._save import _write

DEVICES_IN_A_HOST = 8
# The rounds of messages in a save: to admit the step, return from `save`,
# compare the trees, begin, commit, prune and finish.
ROUNDS = 7
DATA = 'data-000000000000'


def _snapshot_of(
  shapes: dict[str, tuple[int, ...]], grid: tuple[int, ...], count: int
) -> _snapshot.Snapshot:
  """Returns the first host's snapshot of arrays sharded over all devices."""
  holders = np.arange(math.prod(grid)).reshape(*grid, 1) // DEVICES_IN_A_HOST
  leaves, shards = {}, {}
  for path, shape in shapes.items():
    keys = tuple(path.split('/'))
    leaves[path] = _leaves.array_leaf(
      keys, ('dict',) * len(keys), shape, 'float32', ''
    )
    shards[path] = layout.Shards(
      tuple(n // k for n, k in zip(shape, grid)), holders
    )
  snapshot = _snapshot.Snapshot(leaves, _header.make(0, None, None, None))
  snapshot.layout = layout.Layout(leaves, shards, hosts=count)
  return snapshot


def trillion(folder: pathlib.Path, count: int, message_seconds: float) -> None:
  """Times planning and committing a save of 1T parameters with Adam's slots."""
  shapes = {
    f'{part}/layers_{i // 10}/w{i % 10}': (16384, 43008)
    for part in ('target', 'state/param_states/0/mu', 'state/param_states/0/nu')
    for i in range(1420)
  }
  data = epath.Path(folder / DATA)
  data.mkdir(parents=True)
  began = time.perf_counter()
  snapshot = _snapshot_of(shapes, (count * DEVICES_IN_A_HOST // 32, 32), count)
  plan = snapshot.layout
  files, own = plan.index.own_files()
  parallel = time.perf_counter() - began

  # The other hosts' files are empty, and their reports are copies of ours.
  for host in range(count):
    for number in range(len(plan.files)):
      os.close(os.open(data / chunks.chunk_file(host, number), os.O_CREAT))
  reports = [
    json.dumps([(f'{i}{x[0]}', *x[1:]) for x in own]) for i in range(count)
  ]
  began = time.perf_counter()
  content = _write.encode_manifest(snapshot, [], DATA, 0)
  subtrees = [x for report in reports for x in json.loads(report)]
  writer.write_files(data, plan.index.shared_files(subtrees))
  step_folder.file_totals(data)
  writer.write_files(data.parent, {manifest.FILE: content})
  serial = time.perf_counter() - began
  messages = ROUNDS * count * message_seconds

  began = time.perf_counter()
  _read.open_source(folder)
  opening = time.perf_counter() - began
  pieces = sum(len(file.pieces) for file in plan.files.values())
  print(
    f'  {count} hosts, {pieces * count:,} chunks: every host parses '
    f'{len(content) / 2**20:.2f} MiB in {opening:.2f} s, and plans and indexes '
    f'({sum(map(len, files.values())) >> 10} KiB) in {parallel:.1f} s. The '
    f"first host's serial work: {serial:.1f} s, and {messages:.1f} s for "
    'messages.'
  )


def huge_leaf(folder: pathlib.Path) -> None:
  """Writes the first host's share of a 1.2 TiB leaf, and reads it back."""
  snapshot = _snapshot_of({'w': (80, 32768, 125952)}, (1, 256, 32), 1024)
  plan, data = snapshot.layout, epath.Path(folder / DATA)
  data.mkdir(parents=True)

  def fetch(name: str) -> list[np.ndarray]:
    pieces = plan.files[name].pieces
    return [np.full(_regions.extent(x.region), x.number, 'f') for x in pieces]

  writer.write_share(
    data, plan, snapshot.leaves, fetch, seed=0, max_pending_bytes=1 << 28
  )
  content = _write.encode_manifest(snapshot, [], DATA, 0)
  writer.write_files(data.parent, {manifest.FILE: content})
  source = _read.open_source(folder)
  pieces = [x for file in plan.files.values() for x in file.pieces]
  right = sum((source.read('w', x.region) == x.number).all() for x in pieces)
  print(
    f'  a leaf of {source.nbytes / 2**40:.2f} TiB on 1024 hosts: {right} of '
    f"the first host's {len(pieces)} chunks read back verified"
  )
