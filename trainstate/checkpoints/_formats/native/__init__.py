"""trainstate's own format, which docs/format.md describes."""
