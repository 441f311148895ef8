"""How `train` and `check` start JAX, on one host or on several."""

import argparse

import jax

_MAX_CPU_DEVICES = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
  add = parser.add_argument
  add(
    '--cpu_devices',
    type=int,
    default=4,
    metavar='N',
    help='devices to simulate in each process, without an accelerator (4)',
  )
  add('--distributed', action='store_true', help='be one of several processes')
  add(
    '--coordinator',
    metavar='HOST:PORT',
    help='the address of process 0, if JAX cannot detect it',
  )
  add('--num_processes', type=int, metavar='N', help='with --coordinator')
  add('--process_id', type=int, metavar='I', help='with --coordinator')


def start_jax(args: argparse.Namespace) -> None:
  """Sets the number of CPU devices, and connects the hosts of a job."""
  if not 0 < args.cpu_devices <= _MAX_CPU_DEVICES:
    raise ValueError(f'--cpu_devices has to be from 1 to {_MAX_CPU_DEVICES}.')
  jax.config.update('jax_num_cpu_devices', args.cpu_devices)
  place = args.coordinator, args.num_processes, args.process_id
  if place == (None, None, None):
    if args.distributed:
      jax.distributed.initialize()
    return
  if None in place or not args.distributed or not 0 <= place[2] < place[1]:
    raise ValueError(
      '--coordinator, --num_processes and --process_id go together, and with '
      '--distributed. Give all four, with an id below the number of processes.'
    )
  local = args.coordinator.startswith(('127.', 'localhost:'))
  jax.distributed.initialize(
    *place,
    cluster_detection_method='deactivate',
    coordinator_bind_address=args.coordinator if local else None,
  )
