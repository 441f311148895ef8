"""Names for the kinds of value that public signatures take."""

from typing import Any, TypeAlias

#: Nested containers with arrays as leaves, which Python's types cannot express.
PyTree: TypeAlias = Any
