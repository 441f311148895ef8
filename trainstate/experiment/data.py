"""Batches that depend on nothing but the seed and the step."""

from collections.abc import Callable, Sequence
import dataclasses
import functools
from typing import Any
import warnings

import numpy as np

from trainstate.experiment import checks
from trainstate.experiment import hub
from trainstate.experiment import texts

Batch = dict[str, np.ndarray]
Example = tuple[Sequence[int], Sequence[int]]

EOS = 1
_FIRST_BYTE, _BYTE_VOCABULARY = 3, 384
_SENTINELS = 100
_NOISE_DENSITY, _MEAN_SPAN = 0.15, 3
_HELD_OUT = 20  # One twentieth of the data is kept for evaluation.


@dataclasses.dataclass(frozen=True)
class Task:
  """Span corruption of a text, or pairs of input and target.

  Attributes:
    path: The data; by default Python's language reference.
    pairs: Whether it is JSON Lines; by default if its name ends in `.jsonl`.
    tokenizer: A Hugging Face model's name or folder; by default bytes.
    input_length: The encoder's length. Longer inputs are cut.
    target_length: The decoder's length. Longer targets are cut.
  """

  path: str | None = None
  pairs: bool | None = None
  tokenizer: str | None = None
  input_length: int = 512
  target_length: int = 114

  def __post_init__(self) -> None:
    checks.check_fields(self)
    if min(self.input_length, self.target_length) < 4:
      raise ValueError('Task.input_length and target_length start at 4.')

  def pack(self, examples: Sequence[Example]) -> Batch:
    """Returns a batch of the examples, cut or padded, and ended with `EOS`."""

    def rows(side: int, length: int) -> np.ndarray:
      result = np.zeros((len(examples), length), np.int32)
      for row, example in zip(result, examples):
        tokens = [*example[side][: length - 1], EOS]
        row[: len(tokens)] = tokens
      return result

    targets = rows(1, self.target_length)
    return {
      'encoder_input_tokens': rows(0, self.input_length),
      'decoder_input_tokens': np.pad(targets[:, :-1], ((0, 0), (1, 0))),
      'decoder_target_tokens': targets,
    }


class Dataset:
  """Holds a task's tokenized data in memory, and makes batches from it."""

  def __init__(self, task: Task):
    self._task = task
    encode, self.vocab_size = _tokenizer(task.tokenizer)
    suffix = (task.path or '').lower().endswith('.jsonl')
    self._pairs = suffix if task.pairs is None else task.pairs
    items: Any
    if not self._pairs:
      items = encode(texts.read_text(task.path))
      cut = len(items) - len(items) // _HELD_OUT
      train, held_out = items[:cut], items[cut:]
    elif task.path is None:
      raise ValueError(
        'This config trains on your JSON Lines: pass --data FILE.'
      )
    else:
      items = [tuple(map(encode, pair)) for pair in texts.read_pairs(task.path)]
      self._warn_of_cuts(items)
      train = [x for i, x in enumerate(items, 1) if i % _HELD_OUT]
      held_out = items[_HELD_OUT - 1 :: _HELD_OUT]
    if not len(held_out):
      warnings.warn(
        f'{task.path} is too short to hold any of it out, so the evaluation '
        'loss is measured on the training data.',
        stacklevel=2,
      )
    self._splits = train, held_out if len(held_out) else train

  def _warn_of_cuts(self, pairs: Sequence[Any]) -> None:
    """Warns if any example is longer than the task's input or target length."""
    limits = self._task.input_length, self._task.target_length
    count = sum(any(len(x) >= n for x, n in zip(p, limits)) for p in pairs)
    if count:
      warnings.warn(
        f'{count} of {len(pairs)} examples are cut to {limits} tokens. To keep '
        'them whole, raise --gin.INPUT_LENGTH or --gin.TARGET_LENGTH.',
        stacklevel=3,
      )

  def batch(self, seed: int, positions: range, held_out: bool = False) -> Batch:
    """Returns the examples at these positions of an endless shuffled stream."""
    items = self._splits[held_out]
    examples = []
    for position in positions:
      if self._pairs:
        epoch, index = divmod(position, len(items))
        examples.append(items[_order(seed, epoch, len(items))[index]])
      else:
        rng = np.random.default_rng([seed, position])
        examples.append(self._corrupt(items, rng))
    return self._task.pack(examples)

  def _corrupt(self, tokens: np.ndarray, rng: np.random.Generator) -> Example:
    """Makes one example of T5's span corruption from a random window of text.

    Random spans are replaced by sentinel tokens in the input. The target lists
    each sentinel, followed by the span that it replaced.
    """
    length = self._task.input_length - 1
    start = rng.integers(len(tokens))
    window = tokens.take(np.arange(start, start + length), mode='wrap')
    room = (self._task.target_length - 1) * _MEAN_SPAN // (_MEAN_SPAN + 1)
    noise = max(min(round(length * _NOISE_DENSITY), room), 1)
    spans = min(max(noise // _MEAN_SPAN, 1), _SENTINELS)

    def parts(total: int) -> np.ndarray:
      """Splits `total` into `spans` random positive lengths."""
      cuts = 1 + np.sort(rng.choice(total - 1, spans - 1, replace=False))
      return np.diff([0, *cuts, total])

    sizes = np.stack([parts(length - noise), parts(noise)], axis=1)
    pieces = np.split(window, np.cumsum(sizes)[:-1])
    inputs, targets = [], []
    for i in range(spans):
      sentinel = self.vocab_size - 1 - i
      inputs += [*pieces[2 * i], sentinel]
      targets += [sentinel, *pieces[2 * i + 1]]
    return inputs, targets


@functools.lru_cache(4)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
  """Returns the shuffled order of the examples in one epoch."""
  return np.random.default_rng([seed, epoch]).permutation(count)


def _tokenizer(name: str | None) -> tuple[Callable[[str], np.ndarray], int]:
  """Returns a function from text to tokens, and the size of its vocabulary."""
  if name is None:

    def encode(text: str) -> np.ndarray:
      return np.frombuffer(text.encode(), np.uint8) + np.int16(_FIRST_BYTE)

    return encode, _BYTE_VOCABULARY
  tokenizer = hub.tokenizer(name)
  return (
    lambda text: np.array(tokenizer.encode(text, add_special_tokens=False).ids),
    tokenizer.get_vocab_size(),
  )
