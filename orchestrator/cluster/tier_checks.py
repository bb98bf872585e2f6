"""Finds the settings of the cache tiers that this host cannot meet."""

import os
import stat
from pathlib import Path

from orchestrator.config.errors import ConfigError
from orchestrator.config.permissions import require_protected
from orchestrator.config.settings import Config
from transfer.tiers.folder import own_path
from workers.engines.torch.servable import host_memory


def check_tiers(config: Config) -> Config:
    """Returns the config with a folder that any process finds. Raises `ConfigError`.

    A disk that is full or read-only may be put right while the server runs, so workers only report that.
    """
    if config.address:  # A cluster's nodes have their own memory and disks.
        if config.disk_cache_dir and not config.disk_cache_dir.startswith(("/", "~")):
            raise ConfigError("with --address, disk_cache_dir is a path on each node; give an absolute one")
        return config
    workers, memory = sum(config.pools.values()), host_memory()
    if workers * config.tiers().host_bytes >= memory:
        raise ConfigError(
            f"host_cache_gib is {config.host_cache_gib:g} for each of {workers} workers, but this host has "
            f"{memory / 2**30:.1f} GiB; lower it, or use the disk cache"
        )
    if not (config.disk_cache_dir and config.disk_cache_gib):
        return config
    folder = Path(os.path.abspath(os.path.expanduser(config.disk_cache_dir)))
    existing = next(each for each in (own_path(folder), folder, *folder.parents) if os.path.lexists(each))
    if not os.path.isdir(existing):
        raise ConfigError(f"disk_cache_dir is {folder}, but {existing} is not a folder; give another")
    # In a sticky folder such as /tmp, nobody else can replace what a worker makes.
    if os.path.exists(folder) or not existing.stat().st_mode & stat.S_ISVTX:
        require_protected(existing, "the disk cache")
    return config.model_copy(update={"disk_cache_dir": str(folder)})
