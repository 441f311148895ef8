"""Times large transfers against Orbax, with each connection's rate capped.

One connection to a real bucket carries about 90 MB/s, far less than a host's
network does. The tests' local servers get a cap that is much lower still, and
a share that is smaller to match, so that the cores are not the limit.
"""

from collections.abc import Callable
import unittest

from etils import epath
import jax
import numpy as np

from benchmarks import timing
from tests import stores
from trainstate import checkpoints

LEAVES, LEAF_BYTES = 32, 4 << 20
BYTES_PER_SECOND, LATENCY_SECONDS = 1 << 20, 0.01

Tree = dict[str, jax.Array]


def measure(label: str, work: Callable[[], object]) -> float:
  with stores.requests(rate=BYTES_PER_SECOND, latency=LATENCY_SECONDS) as rows:
    seconds = timing.seconds(lambda: jax.block_until_ready(work()))
  streams = stores.streams(rows, 256 << 10)
  print(f'{label:<32} {seconds:6.1f} s on {streams:3} connections', flush=True)
  return seconds


def ours(store: str, tree: Tree) -> tuple[float, float]:
  root = stores.fresh_root(store)
  step = root / 'step'
  checkpoints.save(root / 'warm', {'w': np.ones(1 << 18)})
  save = measure(f'{store}: save', lambda: checkpoints.save(step, tree))
  restore = measure(
    f'{store}: restore', lambda: checkpoints.restore(step, tree).state
  )
  measure(
    f'{store}: convert to safetensors',
    lambda: checkpoints.convert(step, root / 'w.safetensors', to='safetensors'),
  )
  measure(f'{store}: export', lambda: checkpoints.export(tree, root / 'model'))
  return save, restore


def orbax(root: epath.Path, tree: Tree) -> tuple[float, float]:
  # Its clients read their endpoints on import.
  import orbax.checkpoint as ocp

  checkpointer, step = ocp.StandardCheckpointer(), root / 'step'

  def save(path: epath.Path, tree: object) -> None:
    checkpointer.save(path, tree)
    checkpointer.wait_until_finished()

  save(root / 'warm', {'w': np.ones(1 << 18)})
  return (
    measure('gcs: Orbax saves', lambda: save(step, tree)),
    measure('gcs: Orbax restores', lambda: checkpointer.restore(step, tree)),
  )


def main() -> None:
  rng = np.random.default_rng(0)
  tree = {
    f'w{i}': jax.device_put(rng.standard_normal(LEAF_BYTES // 4, np.float32))
    for i in range(LEAVES)
  }
  print(
    f'{LEAVES} leaves of {LEAF_BYTES >> 20} MiB, at '
    f'{BYTES_PER_SECOND >> 20} MiB/s for each connection'
  )
  own = ours('gcs', tree)
  try:
    ours('s3', tree)
  except unittest.SkipTest as reason:
    print(f'No S3: {reason}')
  theirs = orbax(stores.fresh_root('gcs'), tree)
  for work, top, bottom in zip(('save', 'restore'), theirs, own):
    print(f'{work} on GCS: Orbax / ours {top / bottom:5.1f}  target >= 2')


if __name__ == '__main__':
  main()
