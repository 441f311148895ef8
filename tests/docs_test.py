"""Runs the Python in the docs, and the examples, with warnings as errors."""

import contextlib
import importlib
import io
import re

from absl.testing import parameterized

from tests import support
from tests import versions

PAGES = {
  page.name: page
  for page in [
    support.ROOT / 'README.md',
    *sorted(support.ROOT.glob('docs/*.md')),
  ]
}


def blocks(page):
  return re.findall(r'^```python\n(.*?)^```', page.read_text(), re.S | re.M)


class DocsTest(support.TestCase):
  @parameterized.parameters(
    name for name, page in PAGES.items() if blocks(page)
  )
  def test_the_examples_of_a_page_run_in_order(self, name):
    if name == 'nnx.md':  # Older dropout layers fail on Explicit axes.
      versions.needs_out_sharding()
    code = '\n'.join(blocks(PAGES[name]))
    self.assertIn('assert ', code)
    (self.tmp / 'page.py').write_text(code)
    support.finish_quietly('page.py', cwd=self.tmp)

  @parameterized.parameters(*PAGES)
  def test_relative_links_point_to_existing_files(self, name):
    page = PAGES[name]
    for target in re.findall(r'\]\(([^)#]+)[^)]*\)', page.read_text()):
      if not target.startswith('https://'):
        self.assertTrue((page.parent / target).exists(), target)


class ExamplesTest(support.TestCase):
  @parameterized.parameters('linen_trainer', 'nnx_model', 'lora')
  def test_example_reaches_a_low_loss_without_warnings(self, name):
    with (
      contextlib.redirect_stdout(io.StringIO()) as output,
      self.assertQuiet(),
    ):
      importlib.import_module(f'examples.{name}').main(self.tmp)
    self.assertLess(
      float(re.findall(r'loss (\S+)', output.getvalue())[-1]), 0.1
    )

  def test_example_test_suite_passes(self):
    output = support.finish_quietly(support.ROOT / 'examples/state_test.py')
    self.assertIn('Ran 4 tests', output)
