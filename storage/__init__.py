"""Filesystems, shard files, checksums, publishing and the cache."""
