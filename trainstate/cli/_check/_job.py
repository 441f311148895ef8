"""Runs checks on all hosts, so that they stay in step and agree on each row."""

from collections.abc import Callable, Sequence
import contextlib
import os
import re
import secrets
from typing import TypedDict

from etils import epath

from trainstate import checkpoints
from trainstate.checkpoints import _storage
from trainstate.checkpoints._core import _errors
from trainstate.checkpoints._storage import _hosts
from trainstate.checkpoints._storage import plain_files

#: Returns the figure that it found, or raises an error that names the fix.
Check = Callable[['Job'], str]

REPORT = 'Try other devices or another jaxlib, and report this as a bug.'

_SECRET_VARIABLE = re.compile('KEY|SECRET|TOKEN|PASSWORD')
_SECRET_PATTERNS = (
  r'(?<=://)\S*(?=@)',  # A URL's user and password.
  r'(?<=\?)\S*=[^\s)]*',  # A URL's query, which may be signed.
  r'(?i)\b(bearer|basic) +\S{8,}',
  r'(?i)(credential|signature|token|secret|password|key)(_?id)?["\']?'
  r'[=>:] *[^\s,)<]+',
  # Keys and tokens are long words that mix capital letters and digits.
  r'(?=[\w+/.-]*[A-Z])(?=[\w+/.-]*\d)[\w+/.-]{20,}=*',
)


class Row(TypedDict):
  """The result of one check. `ok` is `None` if the check was skipped."""

  name: str
  ok: bool | None
  detail: str


class Skipped(Exception):
  """The check does not apply here, or cannot run."""


def require(condition: object, problem: str) -> None:
  """Fails the current check with the message `problem`, unless `condition`."""
  if not condition:
    raise ValueError(problem)


def _describe(error: Exception, folder: str) -> str:
  """Returns an error's text with advice, and with any credentials masked."""
  text = ' '.join(_errors.reason(error).split())
  values = [
    re.escape(value)
    for name, value in os.environ.items()
    if _SECRET_VARIABLE.search(name) and len(value) >= 6
  ]
  parts = text.split(folder)  # The user's path may look like a token.
  for pattern in (*values, *_SECRET_PATTERNS):
    parts = [
      re.sub(pattern, lambda m: m[0] if folder.startswith(m[0]) else '***', x)
      for x in parts
    ]
  text = folder.join(parts)
  if '[Errno ' in text:  # The system's errors come without advice.
    return f'{text}. Check the permissions and free space, or use another PATH.'
  return text if isinstance(error, ValueError | OSError) else f'{text} {REPORT}'


class Job:
  """The folder in which the checks work, and the results so far.

  Attributes:
    folder: The new folder, which has the same name on all hosts.
    size_mib: How much each host writes, to measure the speed.
    rows: The result of each check that has run, by its name.
    manager: A manager whose save goes on from one check to the next.
    save_began: When that save began.
    has_written: Whether this host may have put anything into the folder.
  """

  def __init__(self, path: epath.Path, size_mib: int):
    self._group = _hosts.Group('`trainstate check`')
    self.index, self.hosts = self._group.index, self._group.size
    self.is_first = self.index == 0
    name, self.size_mib = self._group.lead(
      lambda: (f'trainstate-check-{secrets.token_hex(6)}', size_mib)
    )
    self.folder, self.storage = path / name, _storage.of(path)
    self.is_local = self.has_written = plain_files.is_local(path)
    self.rows: dict[str, Row] = {}
    self.manager: checkpoints.CheckpointManager | None = None
    self.save_began = 0.0
    self._outcome: Row | None = None
    self._new_parents = [
      x for x in self.folder.parents if self.is_local and not os.path.lexists(x)
    ]

  def largest(self, number: int) -> int:
    """Returns the largest of the numbers that the hosts pass."""
    return self._group.run(lambda: number, max)

  def sync(self) -> None:
    """Waits for all hosts, and raises if the check has ended on any of them.

    A check calls this before each save, restore or collective. Otherwise a host
    would wait there for another that has failed, and so never comes.
    """
    self._share(None)
    require(self._outcome is None, 'The check has ended on another host.')

  def _share(self, row: Row | None) -> None:
    """Exchanges the hosts' results of the current check, and keeps the worst.

    A host that is still running the check passes `None`.
    """

    def worst(reports: list[Row | None]) -> Row | None:
      rows = filter(None, reports)
      return min(rows, key=lambda row: row['ok'] is not False, default=None)

    self._outcome = self._group.run(lambda: row, worst)

  def run(self, name: str, check: Check, needs: Sequence[str] = ()) -> None:
    """Runs a check, unless one that it needs has not passed, and adds a row."""
    self._outcome = None
    ok: bool | None
    try:
      if missing := [x for x in needs if not self.has_passed(x)]:
        raise Skipped(f'Needs `{missing[0]}` to pass.')
      ok, detail = True, check(self)
    except Skipped as reason:
      ok, detail = None, str(reason)
    except Exception as error:
      ok, detail = False, _describe(error, os.fspath(self.folder))
      if self.hosts > 1 and not detail.startswith('On process'):
        detail = f'On process {self.index}: {detail}'
    if self._outcome is None:  # The others hear of it at their next `sync`.
      self._share(Row(name=name, ok=ok, detail=detail))
    assert self._outcome is not None
    self.rows[name] = self._outcome

  def has_passed(self, name: str) -> bool:
    """Returns whether a check has passed. A single host shares its folder."""
    if name == 'shared folder' and self.hosts == 1:
      return True
    return name in self.rows and self.rows[name]['ok'] is True

  def end_save(self) -> None:
    """Waits for a save that is still running, whose result nobody needs."""
    if self.manager is not None:
      with contextlib.suppress(checkpoints.CheckpointError):
        self.manager.close()

  def remove_folder(self) -> None:
    """Deletes the folder, and the parents that were made for it."""
    self.end_save()
    if self.has_written and self.storage.stat(self.folder):
      self.storage.delete_folder(self.folder)
    for parent in self._new_parents:
      self.storage.delete_if_empty(parent)
