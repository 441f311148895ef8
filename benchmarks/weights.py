"""Measures loading and exporting a 420 MB Llama. It needs Linux."""

import pathlib
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.flax
import safetensors.numpy

from benchmarks import timing
from trainstate import checkpoints

LAYERS, WIDTH, MLP, VOCABULARY = 16, 1024, 2816, 32000
KEYS, GROUP, HEAD = 4, 4, 64

TABLE = checkpoints.WeightMap(
  [
    ('embed', 'embed'),
    ('{l}.{n:norm,mlp_norm}', '{n:norm,mlp_norm}', 'd -> l d'),
    ('{l}.q', 'q', '(k g h) d -> l d k g h'),
    ('{l}.{c:k,v}', 'kv', '(k h) d -> l d c k h'),
    ('{l}.o', 'o', 'd (k g h) -> l k g h d'),
    ('{l}.{c:gate,up}', 'up', 'f d -> l d c f'),
    ('{l}.down', 'down', 'd f -> l f d'),
  ]
)
LEAVES = {
  'embed': ((VOCABULARY, WIDTH), ('tensor', 'fsdp')),
  'norm': ((LAYERS, WIDTH), (None, 'fsdp')),
  'mlp_norm': ((LAYERS, WIDTH), (None, 'fsdp')),
  'q': ((LAYERS, WIDTH, KEYS, GROUP, HEAD), (None, 'fsdp', 'tensor')),
  'kv': ((LAYERS, WIDTH, 2, KEYS, HEAD), (None, 'fsdp', None, 'tensor')),
  'o': (
    (LAYERS, KEYS, GROUP, HEAD, WIDTH),
    (None, 'tensor', None, None, 'fsdp'),
  ),
  'up': ((LAYERS, WIDTH, 2, MLP), (None, 'fsdp', None, 'tensor')),
  'down': ((LAYERS, MLP, WIDTH), (None, 'tensor', 'fsdp')),
}
LARGEST = VOCABULARY * WIDTH * 2

Params = dict[str, jax.Array]


def target(dtype: str = 'bfloat16') -> dict[str, jax.ShapeDtypeStruct]:
  devices = np.reshape(jax.devices()[:4], (2, 2))
  mesh = jax.sharding.Mesh(devices, ('fsdp', 'tensor'))
  return {
    name: jax.ShapeDtypeStruct(
      shape, jnp.dtype(dtype), sharding=jax.NamedSharding(mesh, jax.P(*axes))
    )
    for name, (shape, axes) in LEAVES.items()
  }


def write_model(file: pathlib.Path) -> None:
  layer = {
    **dict.fromkeys(('norm', 'mlp_norm'), (WIDTH,)),
    **dict.fromkeys('qo', (WIDTH, WIDTH)),
    **dict.fromkeys('kv', (KEYS * HEAD, WIDTH)),
    **dict.fromkeys(('gate', 'up'), (MLP, WIDTH)),
    'down': (WIDTH, MLP),
  }
  shapes: dict[str, tuple[int, ...]] = {'embed': (VOCABULARY, WIDTH)}
  shapes |= {f'{n}.{k}': x for n in range(LAYERS) for k, x in layer.items()}
  rng = np.random.default_rng(0)
  safetensors.numpy.save_file(
    {
      name: rng.integers(0x4000, size=shape, dtype=np.uint16).view(jnp.bfloat16)
      for name, shape in shapes.items()
    },
    file,
  )


def load(file: pathlib.Path, dtype: str = 'bfloat16') -> Params:
  result = checkpoints.restore(file, target(dtype), weight_map=TABLE, cast=True)
  return jax.block_until_ready(result.state)


def load_by_hand(file: pathlib.Path) -> Params:
  """Loads the model with safetensors and NumPy, as a baseline.

  It leaves each transposition to `device_put`, which is faster than NumPy.
  """
  with safetensors.safe_open(file, 'numpy') as stored:

    def stack(*names: str) -> np.ndarray:
      paths = [f'{n}.{name}' for n in range(LAYERS) for name in names]
      array = np.stack([stored.get_tensor(path) for path in paths])
      return np.moveaxis(array.reshape(LAYERS, -1, array.shape[-1]), -1, 1)

    parts = {'kv': ('k', 'v'), 'up': ('gate', 'up')}
    params = {}
    for name, like in target().items():
      if name == 'embed':
        array = stored.get_tensor(name)
      else:
        array = stack(*parts.get(name, (name,))).reshape(like.shape)
      params[name] = jax.device_put(array, like.sharding)
  return jax.block_until_ready(params)


def counter(file: str, name: str) -> int:
  lines = pathlib.Path('/proc/self', file).read_text().splitlines()
  (words,) = [line.split() for line in lines if line.startswith(f'{name}:')]
  return int(words[1]) * (1024 if words[2:] else 1)


def reset_peak() -> int:
  """Resets the peak resident size, and returns the current size."""
  pathlib.Path('/proc/self/clear_refs').write_text('5')
  return counter('status', 'VmRSS')


def measure_load(file: pathlib.Path, label: str) -> None:
  target()
  before, read = reset_peak(), counter('io', 'rchar')
  params = (load if label == 'load' else load_by_hand)(file)
  size = sum(x.nbytes for x in params.values())
  peak = (counter('status', 'VmHWM') - before) / size
  print(f'{label}: peak of {peak:.2f} x the state', end='')
  if label == 'load':
    share = (counter('io', 'rchar') - read) / file.stat().st_size
    print(f' (target 1.25), reads {share:.3f} x the file (target 1)', end='')
  print()


def measure_export(file: pathlib.Path, label: str) -> None:
  source: Params | pathlib.Path = file.with_name('checkpoint')
  if 'checkpoint' not in label:
    source = load(file, 'float32' if 'float32' in label else 'bfloat16')
  before = reset_peak()
  seconds = timing.seconds(
    lambda: checkpoints.export(
      source,
      file.with_name('out'),
      weight_map=TABLE,
      dtype='bfloat16',
      overwrite=True,
    )
  )
  peak = (counter('status', 'VmHWM') - before) / LARGEST
  print(
    f'{label}: {seconds:.1f} s, peak of {peak:.2f} x the largest tensor (<= 3)'
  )


def compare(file: pathlib.Path) -> None:
  write_model(file)
  ours, theirs = load(file), load_by_hand(file)
  for name in LEAVES:
    np.testing.assert_array_equal(
      *[np.asarray(x[name]).view(np.uint16) for x in (ours, theirs)]
    )
  checkpoints.save(file.with_name('checkpoint'), ours)
  del ours, theirs
  times = timing.in_turn(
    {
      'ours': lambda: timing.seconds(lambda: load(file)),
      'theirs': lambda: timing.seconds(lambda: load_by_hand(file)),
    },
    rounds=7,
  )
  timing.report(
    'weight map / safetensors, NumPy and device_put', *times.values(), '<= 1'
  )


def tiny_tensors(file: pathlib.Path, _: str) -> None:
  """Times loading 2,000 tiny tensors, where per-tensor overhead dominates."""
  file, rng = file.with_name('tiny.safetensors'), np.random.default_rng(0)
  tensors = {
    f'layers.{n // 10}.w{n % 10}': rng.random((8, 8), np.float32)
    for n in range(2000)
  }
  safetensors.numpy.save_file(tensors, file)
  like = {k: jax.ShapeDtypeStruct(x.shape, x.dtype) for k, x in tensors.items()}
  rivals = {
    'load': lambda: checkpoints.load(file),
    'safetensors.numpy': lambda: safetensors.numpy.load_file(file),
    'restore': lambda: checkpoints.restore(file, like).state,
    'safetensors.flax': lambda: safetensors.flax.load_file(file),
  }

  def seconds(name: str) -> float:
    results = []
    time = timing.seconds(lambda: results.append(rivals[name]()))
    if name in ('restore', 'safetensors.flax'):
      time += timing.seconds(lambda: jax.block_until_ready(results), False)
    return time

  times = timing.in_turn({k: lambda k=k: seconds(k) for k in rivals}, rounds=11)
  for ours, theirs in (
    ('load', 'safetensors.numpy'),
    ('restore', 'safetensors.flax'),
  ):
    label = f'2,000 tiny tensors: {ours} / {theirs}'
    timing.report(label, times[ours], times[theirs], '<= 2')


TASKS = {
  'tiny tensors': tiny_tensors,
  'compare': lambda file, _: compare(file),
  'load': measure_load,
  'load by hand': measure_load,
  'export of a state': measure_export,
  'export of a float32 state': measure_export,
  'export of a checkpoint': measure_export,
}


def main() -> None:
  with tempfile.TemporaryDirectory() as folder:
    for task in TASKS:
      subprocess.run(
        [sys.executable, '-m', 'benchmarks.weights', task, folder], check=True
      )


if __name__ == '__main__':
  if sys.argv[1:]:
    jax.config.update('jax_num_cpu_devices', 4)
    TASKS[sys.argv[1]](
      pathlib.Path(sys.argv[2], 'model.safetensors'), sys.argv[1]
    )
  else:
    main()
