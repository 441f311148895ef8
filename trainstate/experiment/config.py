"""Defines an experiment's settings, and loads them from gin files and flags."""

from collections.abc import Callable, Sequence
import dataclasses
import difflib
import logging
import os
import re
from typing import Any, Literal
import warnings

import gin
import jax

from trainstate import configs
from trainstate import gin_utils
from trainstate import optimizers
from trainstate import partitioning
from trainstate.experiment import checks
from trainstate.experiment import data
from trainstate.experiment import t5


@dataclasses.dataclass(frozen=True)
class Experiment:
  """Everything that a run depends on. `defaults.gin` explains each setting."""

  model: t5.T5Config
  task: data.Task
  optimizer: optimizers.OptimizerDef
  learning_rate: Callable[[jax.Array], jax.Array] | None
  partitioner: partitioning.PjitPartitioner
  steps: int
  batch_size: int
  microbatches: int
  seed: int
  log_every: int
  save_every: int
  eval_batches: int
  keep: int | None
  keep_best: int | None
  ema_decay: float | None
  loss_scale: bool
  statistics: bool
  tensorboard: bool
  pretrained: str | None
  init_checkpoint: str | None
  param_dtype: str = 'float32'
  slots: Literal['bfloat16', 'int8'] | None = None
  master_weights: bool = False
  guard: bool = False
  guard_sigmas: float = 6.0
  guard_patience: int = 16
  rollback_margin: int = 0
  max_rollbacks: int = 3

  def __post_init__(self) -> None:
    counts = 'seed', 'steps', 'rollback_margin', 'max_rollbacks'
    checks.check_fields(self, may_be_zero=counts, unbounded=('guard_sigmas',))
    needs = dict(
      model='emb_dim', task='pack', optimizer='create', partitioner='partition'
    )
    for name, attribute in needs.items():
      value = getattr(self, name)
      if callable(value) or not hasattr(value, attribute):
        raise ValueError(
          f'Experiment.{name} is {value!r:.80}. Bind it to a call, with its '
          'brackets, as in OPTIMIZER = @optimizers.adamw().'
        )
    if self.pretrained and self.init_checkpoint:
      raise ValueError('Set only one of PRETRAINED and INIT_CHECKPOINT.')
    if self.param_dtype not in ('float32', 'bfloat16'):
      raise ValueError(
        f"PARAM_DTYPE is {self.param_dtype!r}. Give 'float32' or 'bfloat16'."
      )
    if self.slots not in (None, 'bfloat16', 'int8'):
      raise ValueError(
        f"SLOTS is {self.slots!r}. Give None, 'bfloat16' or 'int8'."
      )
    if self.master_weights and self.param_dtype == 'float32':
      raise ValueError(
        'MASTER_WEIGHTS keeps float32 copies of low-precision parameters. '
        "Set PARAM_DTYPE = 'bfloat16' as well, or leave it out."
      )


def two_way_if_possible() -> int:
  """Returns a `num_partitions` that suits any number of devices."""
  return 2 - jax.device_count() % 2


def load(
  files: Sequence[str] = (),
  bindings: Sequence[str] = (),
  search_paths: Sequence[str] = (),
) -> Experiment:
  """Parses `defaults.gin`, then the files, then the bindings.

  Args:
    files: Gin files, by path or by the name of one that ships with trainstate.
    bindings: Lines of gin, such as `BATCH_SIZE = 8`.
    search_paths: More folders in which to look for files.

  Returns:
    The experiment that they describe.

  Raises:
    ValueError: If a file, a binding or a value is wrong.
  """
  defaults = os.path.join(os.path.dirname(configs.__file__), 'defaults.gin')
  paths = [*search_paths, *filter(None, map(os.path.dirname, files))]
  gin.clear_config()
  gin_utils.parse_gin_flags(paths, [defaults], [], finalize_config=False)
  known = _macros()
  for file in files:
    bare = not os.path.splitext(file)[1] and not os.path.isfile(file)
    named = f'{file}.gin' if bare else file
    _attempt(f'read the gin file {file}', gin.parse_config_file, named)
  for name in _unused(known):
    warnings.warn(_unused_message(name, known), stacklevel=2)
    known.append(name)
  for line in bindings:
    _attempt(f'bind {line}', gin.parse_config, line)
  if unused := _unused(known):
    raise ValueError(_unused_message(unused[0], known))
  _attempt('use the config', gin.finalize)
  return _attempt('use the config', gin.get_configurable(Experiment))


def _attempt(action: str, work: Callable[..., Any], *args: Any) -> Any:
  """Calls `work`, and turns any error into a `ValueError` about `action`."""
  logging.disable()  # Gin logs what it is about to raise.
  try:
    return work(*args)
  except Exception as error:  # A config can call anything.
    raise ValueError(f'Cannot {action}: {_reason(error)}') from error
  finally:
    logging.disable(logging.NOTSET)


def _reason(error: Exception) -> str:
  """Returns a short explanation of an error that gin raised, with advice."""
  if isinstance(error, RecursionError):
    return 'it includes itself, or is nested too deep.'
  if isinstance(error, UnicodeError):
    return 'it is binary, or in another encoding. Save it as UTF-8 text.'
  if isinstance(error, SyntaxError):
    return (
      f'line {error.lineno}: {str(error.msg).splitlines()[0]} A string needs '
      'quotes, which a shell must not remove: --gin.NAME="\'text\'".'
    )
  if str(error).startswith('Unable to open file'):
    folder = os.path.dirname(configs.__file__)
    shipped = sorted(x for x in os.listdir(folder) if x.endswith('.gin'))
    missing = str(error).partition('. Searched')[0]
    return f'{missing}. These ship with trainstate: {", ".join(shipped)}.'
  return '\n'.join(str(error).strip().splitlines()[:3])


def _macros() -> list[str]:
  """Returns the names of all macros in the current gin config."""
  return re.findall(r'^([\w/]+) = ', gin.config_str(), re.MULTILINE)


def _unused(known: Sequence[str]) -> list[str]:
  """Returns the macros that are neither in `known` nor used, such as typos."""
  used = re.findall(r'%([\w/]+)', gin.config_str())
  return [name for name in _macros() if name not in (*known, *used)]


def _unused_message(name: str, known: Sequence[str]) -> str:
  """Returns the message for an unused macro, with the nearest known name."""
  nearest = difflib.get_close_matches(name.upper(), known, n=1, cutoff=0)[0]
  return f'Nothing uses the gin macro {name}. Did you mean {nearest}?'
