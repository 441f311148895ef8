"""Bytes on disks and in buckets, and agreement among hosts."""
