"""Times the import, the first save and the first restore of a new process."""

import pathlib
import shutil
import subprocess
import sys
import tempfile

from benchmarks import timing

IMPORT = """
import time
start = time.perf_counter()
import {}
print(time.perf_counter() - start)
"""

# Both libraries are imported before the clock starts.
FIRST_CALL = """
import pathlib, sys
from benchmarks import checkpoints, states, timing
state = states.random_like(states.t5_small())
def work():
  rival = getattr(checkpoints, sys.argv[1])(pathlib.Path(sys.argv[2]), state)
  if sys.argv[3] == 'save':
    rival.start_save()
    rival.wait()
  else:
    rival.restore()
print(timing.seconds(work))
"""


def measure(code: str, *args: object) -> float:
  command = [sys.executable, '-c', code, *map(str, args)]
  return float(
    subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
  )


def main() -> None:
  modules = ('trainstate', 'jax, flax.linen, optax')
  times = timing.in_turn(
    {m: lambda m=m: measure(IMPORT.format(m)) for m in modules}, 11
  )
  timing.report(
    'import: ours / jax, flax.linen and optax', *times.values(), '<= 1.15'
  )
  with tempfile.TemporaryDirectory() as temporary:

    def first(name: str, action: str) -> float:
      folder = pathlib.Path(temporary, name)
      if action == 'save':
        shutil.rmtree(folder, ignore_errors=True)
      return measure(FIRST_CALL, name, folder, action)

    for action in ('save', 'restore'):
      times = timing.in_turn(
        {k: lambda k=k, a=action: first(k, a) for k in ('Orbax', 'Ours')}, 5
      )
      timing.report(f'first {action}: Orbax / ours', *times.values(), '> 1')


if __name__ == '__main__':
  main()
