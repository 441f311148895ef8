"""Times saves and restores of t5-small, against Orbax and a plain write."""

import os
import pathlib
import shutil
import tempfile
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from benchmarks import states
from benchmarks import timing
from trainstate import checkpoints


class Ours:
  def __init__(self, folder: pathlib.Path, state: Any):
    self._manager, self._state = checkpoints.CheckpointManager(folder), state
    self._folder, self._step = folder, 0

  def start_save(self) -> None:
    self._step += 1
    self._manager.save(self._step, self._state)

  def wait(self) -> None:
    self._manager.wait()

  def restore(self) -> None:
    jax.block_until_ready(checkpoints.restore(self._folder, self._state).state)


class Orbax:
  def __init__(self, folder: pathlib.Path, state: Any):
    self._checkpointer, self._tree = (
      ocp.StandardCheckpointer(),
      state.state_dict(),
    )
    self._path = folder / 'step'

  def start_save(self) -> None:
    self._checkpointer.save(self._path, self._tree)

  def wait(self) -> None:
    self._checkpointer.wait_until_finished()

  def restore(self) -> None:
    jax.block_until_ready(self._checkpointer.restore(self._path, self._tree))


class Raw:
  """The baseline: writes the same bytes to one file, with one fsync."""

  def __init__(self, folder: pathlib.Path, state: Any):
    self._path, self._state = folder / 'raw', state

  def start_save(self) -> None:
    with self._path.open('wb') as file:
      for leaf in jax.tree.leaves(self._state):
        file.write(np.asarray(leaf).data)
      file.flush()
      os.fsync(file.fileno())

  def wait(self) -> None:
    pass


def clear(folder: pathlib.Path) -> None:
  folder.mkdir(exist_ok=True)
  for child in folder.glob('[!.]*'):
    shutil.rmtree(child) if child.is_dir() else child.unlink()
  os.sync()


def main() -> None:
  state = states.random_like(states.t5_small())
  leaves = jax.tree.leaves(state)
  print(
    f't5-small: {len(leaves)} leaves, '
    f'{sum(x.nbytes for x in leaves) / 1e6:.0f} MB'
  )
  with tempfile.TemporaryDirectory() as temporary:
    root = pathlib.Path(temporary)
    rivals: Any = {
      k.__name__: k(root / k.__name__, state) for k in (Ours, Raw, Orbax)
    }
    blocked: dict[str, list[float]] = {name: [] for name in rivals}

    def save(name: str) -> float:
      clear(root / name)

      def work() -> None:
        blocked[name].append(
          timing.seconds(rivals[name].start_save, collect=False)
        )
        rivals[name].wait()

      return timing.seconds(work)

    saves = timing.in_turn({k: lambda k=k: save(k) for k in rivals}, 21)
    timing.report(
      'save until durable: Orbax / ours',
      saves['Orbax'],
      saves['Ours'],
      '>= 2.5',
    )
    timing.report(
      'save until durable: ours / raw write',
      saves['Ours'],
      saves['Raw'],
      '<= 1.3',
    )
    timing.report(
      'loop blocked: ours / Orbax',
      blocked['Ours'][1:],
      blocked['Orbax'][1:],
      '<= 0.5',
    )
    reads = timing.in_turn(
      {
        k: lambda k=k: timing.seconds(rivals[k].restore)
        for k in ('Ours', 'Orbax')
      },
      21,
    )
    timing.report(
      'restore: Orbax / ours, verified', reads['Orbax'], reads['Ours'], '>= 4'
    )


if __name__ == '__main__':
  main()
