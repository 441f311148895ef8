"""Names for the kinds of value that public signatures take."""

from typing import Any, TypeAlias

#: Nested containers with arrays as leaves, which Python's types cannot express.
PyTree: TypeAlias = Any
#: An integer scalar. In a state of axes or shardings, those stand in its place.
Step: TypeAlias = Any
