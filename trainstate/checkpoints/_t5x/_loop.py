"""T5X's helpers that start a training script and schedule its saves."""

from collections.abc import Callable, Sequence
import importlib
import types
from typing import Any

from absl import app
import jax


def run_main(
  main: Callable[[Any], Any], flags_parser: Callable[[list[str]], Any]
) -> None:
  """Runs a program with `absl.app.run`.

  Args:
    main: Is called with the result of `flags_parser`.
    flags_parser: Parses the command line.

  Raises:
    SystemExit: Always, with what `main` returns.
  """
  app.run(main, flags_parser=flags_parser)


def import_module(module: str) -> types.ModuleType:
  """Imports a module, such as one that registers a trainer's tasks.

  Args:
    module: Its full name.

  Returns:
    The module.
  """
  return importlib.import_module(module)


def set_hardware_rng_ops() -> None:
  """Makes new PRNG keys use XLA's generator, which is faster on a TPU."""
  jax.config.update('jax_default_prng_impl', 'unsafe_rbg')


def find_first_checkpoint_step(
  checkpoint_steps_index: int,
  checkpoint_steps: Sequence[int] | None,
  first_step: int,
  host_step: int,
) -> int:
  """Finds the next of the listed steps at which a save is still due.

  Args:
    checkpoint_steps_index: Where in `checkpoint_steps` to start looking.
    checkpoint_steps: The steps at which to save, in order.
    first_step: The step from which the run started, which is saved already.
    host_step: The current step.

  Returns:
    That step's index; the last index if there is none, and the given one if no
    steps are listed.

  Examples:
    >>> from trainstate import utils
    >>> utils.find_first_checkpoint_step(0, [10, 20, 30], 20, 20)
    2
  """
  if not checkpoint_steps:
    return checkpoint_steps_index
  for index in range(checkpoint_steps_index, len(checkpoint_steps)):
    step = checkpoint_steps[index]
    if step >= host_step and step != first_step:
      return index
  return len(checkpoint_steps) - 1


def find_next_checkpoint_step(
  checkpoint_steps_index: int,
  inner_num_steps: int,
  is_checkpoint_step: bool,
  host_step: int,
  checkpoint_steps: Sequence[int] | None,
  epoch_end_step: int,
  checkpoint_period: int | None,
  first_step: int,
) -> tuple[int, bool]:
  """Shortens the next inner training loop, so that it ends at a listed step.

  Args:
    checkpoint_steps_index: Where in `checkpoint_steps` to start looking.
    inner_num_steps: How many steps the inner loop would have.
    is_checkpoint_step: Whether a save would be due at its end.
    host_step: The current step.
    checkpoint_steps: The steps at which to save, in order.
    epoch_end_step: The last step that counts.
    checkpoint_period: Steps that are a multiple of this after `first_step` do
      not count, since they are saved anyway.
    first_step: The step from which the run started. Only later ones count.

  Returns:
    The number of steps to train for, and whether to save after them.

  Examples:
    >>> from trainstate import utils
    >>> utils.find_next_checkpoint_step(0, 10, False, 20, [25], 100, 50, 0)
    (5, True)
  """
  for step in (checkpoint_steps or ())[checkpoint_steps_index:]:
    if step > host_step + inner_num_steps:
      break
    periodic = (
      checkpoint_period and (step - first_step) % checkpoint_period == 0
    )
    if first_step < step <= epoch_end_step and not periodic:
      return step - host_step, True
  return inner_num_steps, is_checkpoint_step
