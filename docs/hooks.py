"""MkDocs hooks that add the README, the API reference and the navigation.

The pages are written to be read as Markdown in the repository. Each one in
`docs/` is built: first those in the README's table, in its order.
"""

import ast
import os
import pathlib
import re

import griffe
from mkdocs import exceptions
from mkdocs.structure import files as files_lib
from pygments import formatters

ROOT = pathlib.Path(__file__).resolve().parent.parent
DOCS = ROOT / 'docs'
README = ROOT / 'README.md'

# Code is matched too, so that what looks like a link in it is left alone.
_LINK = re.compile(r'```.*?```|`[^`\n]*`|\]\((?![a-z]+:)([^)#\s]+)', re.S)
_STYLE = """
.wy-nav-content { max-width: 60em; }
.rst-content table.docutils td { white-space: normal; }
.doc-contents:not(.first) { margin-left: 1.5em; }
.doc-heading code { white-space: normal; }
"""


def _public_modules() -> dict[str, griffe.Module]:
  """The modules whose names `tests/api_test.py` holds fixed."""
  extensions = griffe.load_extensions(
    'griffe_sphinx', 'griffe_inherited_docstrings'
  )
  package = griffe.load(
    'trainstate', search_paths=[ROOT], extensions=extensions
  )
  for node in ast.parse((ROOT / 'tests/api_test.py').read_text()).body:
    if isinstance(node, ast.Assign) and node.targets[0].id == 'MODULES':
      names = ast.literal_eval(node.value).split()
      return {name: package[name] for name in names}
  raise LookupError('tests/api_test.py has no MODULES.')


def _is_ours(member: griffe.Object | griffe.Alias) -> bool:
  """Returns false for a name that is imported from another library."""
  return not member.is_alias or member.target_path.startswith('trainstate.')


def _reference(module: griffe.Module) -> str:
  """A page with an entry for each name in the module's `__all__`."""
  parts = [f'# {module.path}', module.docstring.value]
  for name in sorted(map(str, module.exports), key=str.lower):
    member = module.members[name]
    if _is_ours(member):
      parts.append(f'::: {module.path}.{name}')
    else:
      parts.append(f'## `{name}` {{ #{member.path} }}')
      parts.append(f'This is `{member.target_path}`.')
  return '\n\n'.join(parts)


def _uri(path: pathlib.Path) -> str:
  """The page that shows a file or a folder of the repository."""
  if path == README:
    return 'index.md'
  if path.is_relative_to(DOCS):
    return str(path.relative_to(DOCS))
  return f'source/{path.relative_to(ROOT)}.md'


def _targets(page: pathlib.Path) -> list[pathlib.Path]:
  links = filter(None, _LINK.findall(page.read_text()))
  return [pathlib.Path(os.path.normpath(page.parent / link)) for link in links]


def _listing(path: pathlib.Path) -> str:
  """A page with the text of a file, or of the files in a folder."""
  parts = [f'# {path.relative_to(ROOT)}']
  for file in sorted(path.iterdir()) if path.is_dir() else [path]:
    if file.is_file():
      parts += [f'## {file.name}'] if file != path else []
      language = 'python' if file.suffix == '.py' else 'text'
      parts.append(f'`````{language}\n{file.read_text()}`````')
  return '\n\n'.join(parts)


def on_files(files, config):
  """Adds the pages that have no file in `docs/`, and orders all of them."""
  manual = sorted(DOCS.rglob('*.md'))
  reference = {
    f'reference/{name}.md': _reference(module)
    for name, module in _public_modules().items()
  }
  sources = {
    _uri(target): _listing(target)
    for page in [README, *manual]
    for target in _targets(page)
    if target.exists() and _uri(target).startswith('source/')
  }
  style = formatters.HtmlFormatter().get_style_defs('.highlight') + _STYLE
  others = {'index.md': README.read_text(), 'highlight.css': style}
  for uri, content in {**others, **reference, **sources}.items():
    file = files_lib.File.generated(config, uri, content=content)
    if uri in sources:
      file.inclusion = files_lib.InclusionLevel.NOT_IN_NAV
    files.append(file)

  table = README.read_text().split('## Documentation')[1]
  listed = [ROOT / link for link in re.findall(r'\]\((docs/.*?)\)', table)]
  pages = dict.fromkeys([*listed, *manual])
  config.nav = [
    {'Overview': 'index.md'},
    {'Manual': list(map(_uri, pages))},
    {'API reference': list(reference)},
  ]
  return files


def _undescribed_members(cls: griffe.Class) -> list[str]:
  """Lists the members that have no docstring, and that their class omits."""
  described = ' '.join(
    x.docstring.value
    for base in [cls, *cls.mro()]
    for x in (base, base.members.get('__init__'))
    if x is not None and x.docstring
  )
  return [
    name
    for name, member in cls.all_members.items()
    if not name.startswith('_')
    and not member.docstring
    and not re.search(rf'\b{name}\b', described)
  ]


def on_post_build(config):
  """Fails unless the reference describes every public name and member."""
  missing = []
  for name, module in _public_modules().items():
    page = pathlib.Path(config.site_dir, f'reference/{name}.html').read_text()
    for export in map(str, module.exports):
      path, member = f'{module.path}.{export}', module.members[export]
      is_empty = _is_ours(member) and not member.docstring
      if is_empty or f'id="{path}"' not in page:
        missing.append(path)
      elif _is_ours(member) and member.is_class:
        missing += [f'{path}.{x}' for x in _undescribed_members(member)]
  if missing:
    raise exceptions.PluginError(f'The reference lacks {", ".join(missing)}.')


def on_page_markdown(markdown, page, **_):
  """Points links at pages. MkDocs reports those that lead nowhere."""
  uri = page.file.src_uri
  if uri.startswith(('source/', 'reference/')):
    return markdown
  folder = ROOT if uri == 'index.md' else (DOCS / uri).parent

  def relink(match: re.Match[str]) -> str:
    if match[1] is None:
      return match[0]
    target = _uri(pathlib.Path(os.path.normpath(folder / match[1])))
    return f']({os.path.relpath(target, os.path.dirname(uri) or ".")}'

  return _LINK.sub(relink, markdown)
