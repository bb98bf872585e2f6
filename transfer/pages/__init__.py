"""Layouts, pools, prefix hashes, digests and stores."""
