"""`trainstate train`, as its users run it."""

import json
import signal

from absl.testing import parameterized
import pytest

from tests import support
from trainstate import checkpoints
from trainstate import testing
from trainstate.checkpoints._t5x import _events

SMALL = [
  '--gin.T5Config.num_encoder_layers=1',
  '--gin.T5Config.num_decoder_layers=1',
  '--gin.INPUT_LENGTH=32',
]
EXTRAS = [
  '--gin.EMA_DECAY=0.9',
  '--gin.LOSS_SCALE=True',
  '--gin.STATISTICS=True',
  '--gin.TENSORBOARD=True',
]


def rows(workdir):
  file = workdir / 'metrics.jsonl'
  lines = file.read_text().split('\n')[:-1] if file.exists() else []
  return [json.loads(line) for line in lines]


class TrainTest(support.TestCase):
  def start(self, name, *args):
    cache = f'{self.tmp}/compiled'
    command = [
      '-Werror::UserWarning',
      '-m',
      'trainstate',
      'train',
      '--workdir',
      self.tmp / name,
      *SMALL,
      *args,
    ]
    process = support.start(*command, JAX_COMPILATION_CACHE_DIR=cache)
    self.addCleanup(process.kill)
    return process

  def train(self, *args):
    return support.run_cli(
      'train', '--workdir', self.tmp, '--cpu_devices=8', *SMALL, *args
    )

  @pytest.mark.slow
  def test_interrupted_run_equals_an_uninterrupted_one(self):
    output = support.finish(self.start('whole', '--steps=40'))
    self.assertIn('2 data x 2 model', output)
    self.assertIn(f'trainstate inspect {self.tmp}/whole', output)
    self.assertNotIn('warn', output.lower())
    logged = rows(self.tmp / 'whole')
    self.assertEqual([row['step'] for row in logged], [1, 10, 20, 30, 40])
    self.assertLess(logged[-1]['loss'], 0.7 * logged[0]['loss'])

    parts = self.tmp / 'parts'
    for step, number in ((1, signal.SIGTERM), (10, signal.SIGINT)):
      process = self.start('parts', '--steps=40')
      support.wait_for(
        lambda step=step: any(x['step'] == step for x in rows(parts)), process
      )
      process.send_signal(number)
      self.assertIn('Stopped by a signal', support.finish(process))
    stopped = checkpoints.inspect(parts)
    with (parts / 'metrics.jsonl').open('a') as file:  # As after a crash.
      file.write('{"step": 39, "loss": 0}\n{"ste')
    support.finish(self.start('parts', '--steps=40'))
    testing.assert_states_equal(
      checkpoints.load(parts), checkpoints.load(self.tmp / 'whole')
    )
    self.assertEqual(rows(parts), logged)
    metadata = checkpoints.inspect(parts).metadata
    self.assertEqual(metadata['preemptions'], 2)
    self.assertGreater(metadata['seconds'], stopped.metadata['seconds'])

    output = support.finish(
      self.start('parts', '--steps=41', '--cpu_devices=2')
    )
    self.assertIn('Resuming from step 40 on a mesh of 1 data x 2 model', output)

  @pytest.mark.slow
  def test_signal_to_one_host_makes_both_save_and_stop(self):
    shared = [
      '--distributed',
      '--coordinator',
      support.free_address(),
      '--num_processes=2',
    ]
    hosts = [
      self.start('run', *shared, f'--process_id={i}', '--cpu_devices=2')
      for i in (0, 1)
    ]
    support.wait_for(lambda: rows(self.tmp / 'run'), hosts[0])
    hosts[1].send_signal(signal.SIGTERM)
    outputs = [support.finish(host) for host in hosts]
    info = checkpoints.inspect(self.tmp / 'run')
    self.assertIn(f'saved step {info.step}', outputs[0])
    self.assertEqual(info.metadata['preemptions'], 1)
    self.assertEqual(support.run_cli('verify', self.tmp / 'run')[0], 0)

  def test_run_logs_extras_keeps_best_step_and_refuses_new_model(self):
    cadence = ['--gin.SAVE_EVERY=2', '--gin.KEEP=1', '--gin.MICROBATCHES=2']
    with self.assertQuiet():
      status, output = self.train('--steps=4', *cadence, *EXTRAS)
    self.assertEqual(status, 0, output)
    last = rows(self.tmp)[-1]
    self.assertAlmostEqual(last['learning_rate'], 0.03 * 3 / 10)
    self.assertEqual(last['loss_scale'], 65536)
    self.assertLess(last['eval_loss'], last['ema_eval_loss'])
    log = checkpoints.PytreeLog(self.tmp / 'statistics.log').read()
    self.assertEqual([step for step, _ in log], [1, 2, 4])
    self.assertAlmostEqual(
      _events.scalars(self.tmp, 'tensorboard/loss')[4], last['loss']
    )

    status, output = self.train(
      '--steps=8', *cadence[:2], '--gin.LEARNING_RATE=3.0'
    )
    self.assertEqual(status, 0, output)
    self.assertEqual(checkpoints.all_steps(self.tmp), [4, 8])
    self.assertCountEqual(checkpoints.load(self.tmp)['extras'], ['rng'])

    before = (self.tmp / 'config.gin').read_text()
    status, output = self.train(
      '--gin.T5Config.num_heads=8', '--gin.T5Config.head_dim=8'
    )
    self.assertEqual(status, 2)
    self.assertIn('num_heads was 4 and is now 8', output)
    self.assertEqual((self.tmp / 'config.gin').read_text(), before)

  @parameterized.parameters(
    ['--gin_file=demo.gin --gin.GUARD=True'],
    ['--gin_file=muon.gin'],
    ['--gin_file=frozen_encoder.gin'],
    ["--gin_file=adamw.gin --gin.PARAM_DTYPE='bfloat16' --gin.SLOTS='int8'"],
  )
  @pytest.mark.slow
  def test_a_run_and_its_resume_give_no_warning(self, options):
    for steps in (2, 3):
      with self.assertQuiet():
        status, output = self.train(f'--steps={steps}', *options.split())
      self.assertEqual(status, 0, output)
    self.assertIn('Resuming from step 2', output)

  def test_non_finite_state_is_not_saved(self):
    status, output = self.train(
      '--gin.LEARNING_RATE=1e30', '--gin.SAVE_EVERY=1'
    )
    self.assertEqual(status, 1)
    self.assertIn('not finite', output)
    for value in support.flat(checkpoints.load(self.tmp)).values():
      self.assertTrue((abs(value) < float('inf')).all())

  @parameterized.parameters(
    ('--stepz=3', 'unrecognized arguments: --stepz'),
    ('--steps=-1', 'steps is -1'),
    ('--cpu_devices=0', '--cpu_devices'),
    ('--process_id=1', '--distributed'),
    ('--data={}/none', 'does not exist'),
    ('--data={}/empty', 'is empty'),
    ('--data={}/binary', 'binary'),
    ('--workdir={}/empty/run', 'Cannot write to'),
    ('--gin_file=t5_tiny.gin', 't5_1_1_small.gin'),
    ('--gin_file={}/binary', 'UTF-8'),
    ('--gin_file={}/loop', 'includes itself'),
    ('--gin.LEARNING_RAT=1', 'Did you mean LEARNING_RATE?'),
    ('--gin.T5Config.depth=1', "parameter named 'depth'"),
    ('--gin.Nothing.x=1', 'Nothing'),
    ('--gin.DTYPE=bfloat16', 'A string needs quotes'),
    ('--gin.BATCH_SIZE=1.5', 'Give an integer from 1 up'),
    ('--gin.BATCH_SIZE=3', 'multiple of 4'),
    ('--gin.NUM_PARTITIONS=3', 'does not divide the 8 devices'),
    ('--gin.OPTIMIZER=@Adafactor', 'with its brackets'),
  )
  def test_bad_argument_exits_with_a_short_message(self, argument, message):
    (self.tmp / 'empty').write_text('\n')
    (self.tmp / 'binary').write_bytes(bytes(range(255, -1, -1)))
    (self.tmp / 'loop').write_text(f"include '{self.tmp}/loop'")
    status, output = self.train(argument.format(self.tmp))
    self.assertEqual(status, 2, output)
    self.assertIn(message, output)
    self.assertLess(len(output), 500)
