"""Runs every benchmark, or those that are named, each in a fresh process."""

import subprocess
import sys

NAMES = (
  'dispatch',
  'nnx',
  'adafactor',
  'precision',
  'muon',
  'checkpoints',
  'cold',
  'scale',
  'buckets',
  'streams',
  'runs',
  'adapters',
  'guard',
  'weights',
  'handover',
  'memory',
  'growth',
)

for name in sys.argv[1:] or NAMES:
  subprocess.run([sys.executable, '-m', f'benchmarks.{name}'], check=True)
