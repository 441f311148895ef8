"""Parses and matches name templates such as `layers.{l}.{c:k,v}_proj`."""

from collections.abc import Collection, Iterable, Mapping
import dataclasses
import difflib
import re
from typing import Generic, TypeVar

T = TypeVar('T')

# The number that each placeholder stands for.
Values = dict[str, int]
# The words that may stand at one place of a name, or `None` for any number.
Words = tuple[str, ...] | None

_PLACEHOLDER = re.compile(r'\{([^{}]*)\}')
_NUMBER = '0|[1-9][0-9]{0,8}'
_DIGITS = re.compile('[0-9]{0,9}')
_MAX_LENGTH = 4096
_MAX_PLACEHOLDERS = 8


class Name:
  """A path template, with placeholders for numbers or for listed words.

  Attributes:
    text: The name as it was written.
    words: Each placeholder's words, in order, or `None` if it is a number.
  """

  def __init__(self, text: str, known: Mapping[str, Words] | None = None):
    """Parses `text`, or raises a `ValueError`.

    Args:
      text: The name.
      known: The words of placeholders for which `text` lists none.
    """
    self.text, self._known = text, known or {}
    self.words: dict[str, Words] = {}
    parts = _PLACEHOLDER.split(text)
    if len(text) > _MAX_LENGTH or len(parts) // 2 > _MAX_PLACEHOLDERS:
      raise ValueError(
        f'a name may have {_MAX_LENGTH} characters and {_MAX_PLACEHOLDERS} '
        'placeholders'
      )
    self._literals = parts[::2]
    if re.search('[{}]', ''.join(self._literals)):
      raise ValueError(f'the braces in {text!r} do not pair up')
    self._places = [self._declare(inside) for inside in parts[1::2]]
    regex = re.escape(self._literals[0])
    for n, (name, literal) in enumerate(zip(self._places, self._literals[1:])):
      words = self.words[name]
      after = self._places[n + 1 : n + 2]
      if not (words or literal) and after and not self.words[after[0]]:
        raise ValueError(f'nothing separates two numbers in {text!r}')
      choices = '|'.join(map(re.escape, words)) if words else _NUMBER
      regex += f'({choices}){re.escape(literal)}'
    self._regex = re.compile(regex)

  def _declare(self, inside: str) -> str:
    """Parses the text in a placeholder's braces, and returns its name."""
    name, colon, listed = (part.strip() for part in inside.partition(':'))
    if not name.isidentifier():
      raise ValueError(
        f'{{{inside}}} is not a placeholder, such as {{l}} or {{c:k,v}}'
      )
    words = tuple(w.strip() for w in listed.split(',')) if colon else None
    if words and (not listed or len(set(words)) < len(words)):
      raise ValueError(f'{{{inside}}} needs words that differ')
    words = words or self._known.get(name)
    # A later `{c}` in the same name repeats the first.
    if self.words.setdefault(name, words) != words and colon:
      raise ValueError(f'{{{name}}} has two meanings in {self.text!r}')
    return name

  def steps(self) -> list[Words]:
    """Lists the strings allowed at each position of the name, left to right."""
    steps: list[Words] = [(self._literals[0],)]
    for name, literal in zip(self._places, self._literals[1:]):
      steps += [self.words[name], (literal,)]
    return steps

  def match(self, path: str) -> Values | None:
    """Returns the placeholder values in `path`, or `None` for no match."""
    found = self._regex.fullmatch(path)
    if found is None:
      return None
    values: Values = {}
    for name, text in zip(self._places, found.groups()):
      words = self.words[name]
      value = words.index(text) if words else int(text)
      if values.setdefault(name, value) != value:
        return None
    return values

  def holds(self, values: Mapping[str, int]) -> bool:
    """Returns whether every value is in range for its placeholder's words."""
    return all(
      not words or values.get(name, 0) < len(words)
      for name, words in self.words.items()
    )

  def format(self, values: Mapping[str, int]) -> str:
    """Fills in the placeholders with `values`, using 0 for any not given."""
    text = self._literals[0]
    for name, literal in zip(self._places, self._literals[1:]):
      words, value = self.words[name], values.get(name, 0)
      text += (words[value] if words else str(value)) + literal
    return text


@dataclasses.dataclass(eq=False)
class _Node:
  """A node of the trie in `Index`, for the names that share a prefix.

  Attributes:
    children: The node after each next step.
    by_word: Those nodes, by the length of a word and then by the word.
    ends: The positions in the index of the names that end here.
  """

  children: dict[Words, '_Node'] = dataclasses.field(default_factory=dict)
  by_word: dict[int, dict[str, list['_Node']]] = dataclasses.field(
    default_factory=dict
  )
  ends: list[int] = dataclasses.field(default_factory=list)


class Index(Generic[T]):
  """A trie that finds the names that match a path, without trying each one."""

  def __init__(self, items: Iterable[tuple[Name, T]]):
    self._items, self._root = list(items), _Node()
    for position, (name, _) in enumerate(self._items):
      node = self._root
      for step in name.steps():
        if step not in node.children:
          node.children[step] = child = _Node()
          for word in step or ():
            words = node.by_word.setdefault(len(word), {})
            words.setdefault(word, []).append(child)
        node = node.children[step]
      node.ends.append(position)

  def find(self, path: str) -> list[tuple[T, Values]]:
    """Returns the items whose names match `path`, with placeholder values."""
    positions: list[int] = []
    level = {(self._root, 0)}
    while level:
      following = set()
      for node, at in level:
        positions += node.ends if at == len(path) else []
        for length, words in node.by_word.items():
          children = words.get(path[at : at + length], ())
          following.update([(child, at + length) for child in children])
        if None in node.children and (digits := _DIGITS.match(path, at)):
          ends = range(at + 1, digits.end() + 1)
          following.update([(node.children[None], end) for end in ends])
      level = following
    items = [self._items[position] for position in sorted(positions)]
    matches = [(item, name.match(path)) for name, item in items]
    return [(item, values) for item, values in matches if values is not None]


def family(path: str) -> str:
  """Replaces the numbers in a path by 0, so that all layers compare equal."""
  return re.sub('[0-9]+', '0', path)


def nearest(name: str, among: Collection[str]) -> list[str]:
  """Returns up to three paths most like `name`, with one layer for each."""
  kinds: dict[str, str] = {}
  numbers = re.findall('[0-9]+', name)
  for path in among:
    if family(path) not in kinds or re.findall('[0-9]+', path) == numbers:
      kinds[family(path)] = path
  close = difflib.get_close_matches(family(name), kinds, n=3, cutoff=0.3)
  return [kinds[kind] for kind in close]
