"""Gin files and `--gin.NAME=VALUE` flags, as T5X has them."""

from collections.abc import Callable, Mapping, Sequence
import functools
import inspect
import io
import os
from typing import IO, Any, Protocol

from absl import app
from etils import epath
import gin
import jax

from trainstate import configs
from trainstate._compat import _gin
from trainstate._compat import _left_out
from trainstate.checkpoints._storage import plain_files

__all__ = [
  'bool_fn',
  'get_gin_config_str',
  'parse_gin_flags',
  'rewrite_gin_args',
  'run',
  'string_split_fn',
  'sum_fn',
  'summarize_gin_config',
]

_MAX_FILE_BYTES = 1 << 20


class _TextWriter(Protocol):
  """The methods of CLU's `MetricWriter` that this module calls."""

  def write_texts(self, step: int, texts: Mapping[str, str]) -> None: ...

  def flush(self) -> None: ...


def _find(name: str) -> str | None:
  """Returns the path of a gin file in the search paths, or `None`."""
  # If gin did the search, it would log an error for each folder that lacks the
  # file. It has no public way to list its search paths.
  places = [*gin.config._LOCATION_PREFIXES, os.path.dirname(configs.__file__)]
  if not plain_files.is_local(name):
    return name if plain_files.is_file(name) else None
  return next(filter(_is_file, (os.path.join(x, name) for x in places)), None)


def _is_file(path: str) -> bool:
  # Like gin, skip a local folder that cannot be searched.
  return (
    os.path.isfile if plain_files.is_local(path) else plain_files.is_file
  )(path)


def _open(name: str) -> IO[str]:
  """Opens a gin file on a disk or in a bucket, and skips a byte order mark."""
  path = _find(name) or name
  if plain_files.size(path) > _MAX_FILE_BYTES:
    raise ValueError(f'{path} is over 1 MiB, too large for a gin file.')
  if (content := plain_files.read(path)) is None:
    raise FileNotFoundError(f'{path} does not exist.')
  (stream := io.BytesIO(content)).name = path  # For gin's messages.
  return io.TextIOWrapper(stream, encoding='utf-8-sig')


@functools.cache
def _install_reader() -> None:
  """Makes gin read files, including those in `include` lines, with `_open`."""
  # Gin's own reader fails on a byte order mark, and the public
  # `register_file_reader` would give that reader priority over ours.
  gin.config._FILE_READERS.insert(0, (_open, _find))


def parse_gin_flags(
  gin_search_paths: Sequence[str],
  gin_files: Sequence[str],
  gin_bindings: Sequence[str],
  skip_unknown: bool | Sequence[str] = False,
  finalize_config: bool = True,
) -> None:
  """Parses the files, then the bindings. Later ones win.

  Args:
    gin_search_paths: Where to look for files and includes, after the working
      folder and before the configs that ship with trainstate.
    gin_files: The files, on a disk or in a bucket.
    gin_bindings: Lines of gin.
    skip_unknown: Pass over bindings of unknown names, or of those listed.
    finalize_config: Lock the config afterwards.

  Raises:
    OSError: A file is not found, or cannot be read.
    ValueError: A file is over 1 MiB or not UTF-8, or a binding is unknown.
    SyntaxError: A line is not gin.
  """
  _install_reader()
  for path in gin_search_paths or ():
    gin.add_config_file_search_path(os.fspath(path))
  try:
    gin.parse_config_files_and_bindings(
      [os.fspath(file) for file in gin_files or ()],
      gin_bindings,
      skip_unknown=skip_unknown,
      finalize_config=finalize_config,
    )
  except (AttributeError, ValueError) as error:
    if explanation := _left_out.explain_gin_error(str(error)):
      raise ValueError(f'{error}\n{explanation}') from error
    raise


def rewrite_gin_args(args: Sequence[str]) -> list[str]:
  """Turns each `--gin.a=b` into `--gin_bindings=a = b`.

  Args:
    args: A command line.

  Returns:
    The same, with its other arguments as they were.

  Raises:
    ValueError: A `--gin.` flag has no `=`.

  Examples:
    >>> from trainstate import gin_utils
    >>> gin_utils.rewrite_gin_args(['--gin.STEPS=3', '--other'])
    ['--gin_bindings=STEPS = 3', '--other']
  """

  def rewrite(arg: str) -> str:
    if not arg.startswith('--gin.'):
      return arg
    name, equals, value = arg.removeprefix('--gin.').partition('=')
    if not equals:
      raise ValueError(
        f"Gin bindings must be of the form '--gin.<param>=<value>', got: {arg}"
      )
    return f'--gin_bindings={name} = {value}'

  return [rewrite(arg) for arg in args]


@_gin.configurable(__name__)
def get_gin_config_str(show_provenance: bool = False) -> str:
  """Returns the current config, as text that gin can parse again.

  Args:
    show_provenance: Note where each value was set, if gin can; 0.5 cannot.

  Returns:
    Every binding, whether or not it has been used.
  """
  able = 'show_provenance' in inspect.signature(gin.config_str).parameters
  return gin.config_str(**{'show_provenance': show_provenance} if able else {})


@_gin.configurable(__name__)
def summarize_gin_config(
  model_dir: epath.PathLike, summary_writer: _TextWriter | None, step: int
) -> None:
  """Records the current config. Only process 0 does so.

  Args:
    model_dir: The folder for `config.gin`, on a disk or in a bucket.
    summary_writer: A CLU `MetricWriter` that also gets it as text, or `None`.
    step: The step of that summary.

  Raises:
    OSError: The file cannot be written.
  """
  if jax.process_index() != 0:
    return
  text = get_gin_config_str()
  plain_files.write(epath.Path(model_dir) / 'config.gin', text.encode())
  if summary_writer is not None:
    summary_writer.write_texts(step, {'config': gin.markdown(text)})
    summary_writer.flush()


def run(main: Callable[[Sequence[str]], Any]) -> None:
  """Rewrites the `--gin.NAME=VALUE` flags, and calls `absl.app.run`.

  Args:
    main: Is called with the arguments that are not flags.

  Raises:
    SystemExit: Always, with what `main` returns.
  """
  app.run(
    main,
    flags_parser=lambda args: app.parse_flags_with_usage(
      rewrite_gin_args(args)
    ),
  )


@_gin.configurable(__name__)
def sum_fn(var1: Any = gin.REQUIRED, var2: Any = gin.REQUIRED) -> Any:
  """Adds two values, for use in config files.

  Args:
    var1: The left operand.
    var2: The right operand.

  Returns:
    `var1 + var2`.
  """
  return var1 + var2


@_gin.configurable(__name__)
def bool_fn(var1: Any = gin.REQUIRED) -> bool:
  """Converts a value to `bool`, for use in config files.

  Args:
    var1: Any value.

  Returns:
    Whether it counts as true.
  """
  return bool(var1)


@_gin.configurable(__name__)
def string_split_fn(
  text: str = gin.REQUIRED,
  separator: str = gin.REQUIRED,
  maxsplit: int = -1,
  index: int | None = None,
) -> str | list[str]:
  """Calls `str.split`, for use in config files.

  Args:
    text: What to split.
    separator: Where to split it.
    maxsplit: The most splits to make; by default all.
    index: Selects one part.

  Returns:
    The parts, or the one that `index` selects.

  Raises:
    IndexError: There is no such part.
  """
  parts = text.split(separator, maxsplit)
  return parts if index is None else parts[index]
