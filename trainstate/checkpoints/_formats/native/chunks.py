"""The chunks of format 2: their shapes, their files and their checksums."""

from collections.abc import Sequence
import math
import re

import numpy as np
import xxhash

#: A table's entry, which says where a chunk is stored.
PLACE = np.dtype([('host', '<u4'), ('file', '<u4'), ('offset', '<u8')])
CHECKSUM = np.dtype('<u8')
#: The files in a data folder that a reader needs.
FILE = re.compile(r'(chunks|iterator)\.\d+\.\d+|(pack|table)\.\d+')

# Up to this size xxhash does not release the GIL. Getting the GIL back from a
# busy training loop would take longer than the hash itself.
_MAX_BLOCK_BYTES = 64 << 10
MIN_BLOCK_BYTES = 4 << 10
_FEW_CHUNKS = 64


def chunk_file(host: int, number: int) -> str:
  return f'chunks.{host}.{number}'


def pack_file(number: int) -> str:
  return f'pack.{number}'


def table_file(host: int) -> str:
  return f'table.{host}'


def cut(
  shape: Sequence[int], shard: Sequence[int], count: int
) -> tuple[int, ...]:
  """Returns a chunk shape that cuts a shard into about `count` pieces.

  Each chunk is contiguous, and all are on one regular grid, as in zarr. The
  last one may reach past the end of the array, but not into another shard.
  """
  for axis, length in enumerate(shard):
    is_last = axis + 1 == len(shard)
    if length % count == 0:
      rows = length // count
    elif not is_last and math.lcm(length, count) <= _FEW_CHUNKS:
      count //= math.gcd(count, length)  # So that replicas get equal shares.
      continue
    elif not is_last and length < count:
      count = -(-count // length)
      continue
    elif length == shape[axis]:
      rows = -(-length // count)
    else:
      nearest_first = [*range(count, 16 * count), *range(count, 0, -1)]
      rows = length // next(n for n in nearest_first if length % n == 0)
    return (*[1] * axis, rows, *shard[axis + 1 :])
  return ()


def grid(shape: Sequence[int], chunks: Sequence[int]) -> tuple[int, ...]:
  """Returns the number of chunks along each axis of an array."""
  return tuple([-(-size // n) for size, n in zip(shape, chunks)])


def block_bytes(chunk_bytes: int) -> int:
  """Returns how many bytes one checksum covers, which is the smallest read."""
  block = 1 << (chunk_bytes // 32).bit_length()
  return min(max(block, MIN_BLOCK_BYTES), _MAX_BLOCK_BYTES)


def header_bytes(chunk_bytes: int, block: int) -> int:
  """Returns the size of the checksums that are stored before a chunk's data."""
  return -(-chunk_bytes // block) * CHECKSUM.itemsize


def seed(checkpoint: int, path: str, chunk: int) -> int:
  """Returns the checksum seed for one chunk of one array of one checkpoint.

  Data that belongs anywhere else then fails its checksum.
  """
  name = f'{chunk}/{path}'.encode('utf-8', 'surrogatepass')
  return xxhash.xxh3_64_intdigest(name, checkpoint)


def checksums(data: np.ndarray, block: int, first_seed: int) -> np.ndarray:
  """Returns the checksum of each block of `data`, using consecutive seeds."""
  view, digest = data.data, xxhash.xxh3_64_intdigest
  return np.array(
    [
      digest(view[start : start + block], (first_seed + i) % 2**64)
      for i, start in enumerate(range(0, data.size, block))
    ],
    CHECKSUM,
  )
