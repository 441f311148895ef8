"""Counts round trips to a bucket, against Orbax, on the tests' local servers.

The count is the length of the longest chain of requests that do not overlap.
Each request is delayed, so that requests made at once are seen to overlap.
"""

from collections.abc import Callable
import time
from typing import Any
import unittest

from etils import epath
import jax
import numpy as np

from tests import stores
from tests import support
from trainstate import checkpoints

STEPS, LEAVES, LEAF_BYTES = 50, 96, 512 << 10
LATENCY_SECONDS = 0.1
TARGETS = {
  'List the steps': 8,
  'A steady save, until it returns': 2,
  'That save, whole, with pruning': 40,
  'Restore the latest step': 24,
  'Restore a known step': 24,
  'Load a small T5X checkpoint': 40,
}
Rows = list[dict[str, Any]]


def _tree(leaf_bytes: int) -> dict[str, jax.Array]:
  rng = np.random.default_rng(0)
  return {
    f'w{i}': jax.device_put(rng.random(leaf_bytes // 4, np.float32))
    for i in range(LEAVES)
  }


def _requests(work: Callable[[], object]) -> Rows:
  with stores.requests(latency=LATENCY_SECONDS) as rows:
    jax.block_until_ready(work())
  return rows


def _save(start: Callable[[], object], wait: Callable[[], None]) -> list[Rows]:
  """Returns a save's requests until the call returns, and all of them."""
  with stores.requests(latency=LATENCY_SECONDS) as rows:
    start()
    returned = time.time()
    wait()
  return [[row for row in rows if row['end'] <= returned], rows]


def ours(store: str) -> list[Rows]:
  run, tree, small = stores.fresh_root(store), _tree(LEAF_BYTES), _tree(64)
  t5x = support.reference() / 'checkpoints/native_adafactor/checkpoint_3'
  t5x = stores.copy(t5x, stores.fresh_root(store) / 'checkpoint_3')
  with checkpoints.CheckpointManager(run, keep=STEPS) as manager:
    for step in range(STEPS):  # Old steps are small, to spare the memory.
      manager.save(step, small)
    manager.save(STEPS, tree)
    manager.wait()
    save = _save(lambda: manager.save(STEPS + 1, tree), manager.wait)
  assert manager.all_steps() == list(range(2, STEPS + 2))
  return [
    _requests(lambda: checkpoints.CheckpointManager(run).all_steps()),
    *save,
    _requests(lambda: checkpoints.restore(run, tree).state),
    _requests(lambda: checkpoints.restore(run, tree, step=STEPS).state),
    _requests(lambda: checkpoints.load(t5x)),
  ]


def orbax(run: epath.Path) -> list[Rows | None]:
  # Its clients read their endpoints on import.
  import orbax.checkpoint as ocp

  def manager() -> Any:
    options = ocp.CheckpointManagerOptions(max_to_keep=STEPS)
    return ocp.CheckpointManager(run, options=options)

  tree = _tree(LEAF_BYTES)
  with manager() as first:
    first.save(0, args=ocp.args.StandardSave(_tree(64)))
  for step in range(1, STEPS):
    stores.copy(run / '0', run / str(step))
  opened: list[Any] = []
  listing = _requests(lambda: opened.append(manager()))
  with opened[0] as writer:
    arguments = ocp.args.StandardSave(tree)
    writer.save(STEPS, args=arguments)
    writer.wait_until_finished()
    save = _save(
      lambda: writer.save(STEPS + 1, args=arguments), writer.wait_until_finished
    )
    assert list(writer.all_steps()) == list(range(2, STEPS + 2))
    target = ocp.args.StandardRestore(tree)
    known = _requests(lambda: writer.restore(STEPS, args=target))
  # To find the latest step, it lists them all as above.
  return [listing, *save, listing + known, known, None]


def main() -> None:
  columns: dict[str, Any] = {'GCS': ours('gcs')}
  try:
    columns['S3'] = ours('s3')
  except unittest.SkipTest as reason:
    print(f'No S3: {reason}')
  columns['Orbax, GCS'] = orbax(stores.fresh_root('gcs'))
  title = 'Round trips (requests)'
  print(f'{title:<34}' + ''.join(f'{name:>12}' for name in columns))
  for (work, target), *cells in zip(TARGETS.items(), *columns.values()):
    texts = [f'{stores.serial(x)} ({len(x)})' if x else '' for x in cells]
    row = ''.join(f'{text:>12}' for text in texts)
    print(f'{work:<34}{row}  target {target}', flush=True)


if __name__ == '__main__':
  main()
