"""Names with placeholders, such as `layers.{l}.{c:k,v}_proj.weight`."""

from collections.abc import Collection, Mapping
import difflib
import re

# The number that each placeholder stands for.
Values = dict[str, int]

_PLACEHOLDER = re.compile(r'\{([^{}]*)\}')
_NUMBER = '0|[1-9][0-9]{0,8}'
_MAX_LENGTH = 4096
_MAX_PLACEHOLDERS = 8


class Name:
  """A path that is literal but for its placeholders.

  Attributes:
    text: The name as it was written.
    words: Each placeholder's words, in order, or `None` if it is a number.
  """

  def __init__(self, text: str):
    """Parses `text`, or raises a `ValueError`."""
    self.text = text
    self.words: dict[str, tuple[str, ...] | None] = {}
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
    name, colon, listed = (part.strip() for part in inside.partition(':'))
    if not name.isidentifier():
      raise ValueError(
        f'{{{inside}}} is not a placeholder, such as {{l}} or {{c:k,v}}'
      )
    words = tuple(w.strip() for w in listed.split(',')) if colon else None
    if words and (not listed or len(set(words)) < len(words)):
      raise ValueError(f'{{{inside}}} needs words that differ')
    # A later `{c}` in the same name repeats the first.
    if self.words.setdefault(name, words) != words and colon:
      raise ValueError(f'{{{name}}} has two meanings in {self.text!r}')
    return name

  def match(self, path: str) -> Values | None:
    """What the placeholders stand for in `path`; `None` if it is another."""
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
    """Whether it has a word for each of these values that needs one."""
    return all(
      not words or values.get(name, 0) < len(words)
      for name, words in self.words.items()
    )

  def format(self, values: Mapping[str, int]) -> str:
    """The path for these values. A placeholder without one is 0."""
    text = self._literals[0]
    for name, literal in zip(self._places, self._literals[1:]):
      words, value = self.words[name], values.get(name, 0)
      text += (words[value] if words else str(value)) + literal
    return text


def family(path: str) -> str:
  """What the paths of the same tensor in each layer have in common."""
  return re.sub('[0-9]+', '0', path)


def nearest(name: str, among: Collection[str]) -> list[str]:
  """The few paths most like `name`, each of another kind of tensor."""
  kinds: dict[str, str] = {}
  numbers = re.findall('[0-9]+', name)
  for path in among:
    if family(path) not in kinds or re.findall('[0-9]+', path) == numbers:
      kinds[family(path)] = path
  close = difflib.get_close_matches(family(name), kinds, n=3, cutoff=0.3)
  return [kinds[kind] for kind in close]
