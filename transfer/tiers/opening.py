"""Opens the tiers that a worker's settings ask for."""

import logging
from pathlib import Path

from transfer.tiers.disk import DiskStore
from transfer.tiers.folder import Exposure
from transfer.tiers.host import HostStore
from transfer.tiers.settings import TierSettings
from transfer.tiers.store import BlockShape, TierStore

log = logging.getLogger(__name__)


def open_stores(settings: TierSettings, shape: BlockShape, exposure: Exposure) -> list[TierStore]:
    """The fastest first. A folder that cannot be used now is a fault of its store, which tries again."""
    stores: list[TierStore] = []
    if settings.host_bytes:
        stores.append(HostStore(shape, settings.host_bytes))
    if settings.disk_dir and settings.disk_bytes:
        path = Path(settings.disk_dir).expanduser().absolute()
        stores.append(DiskStore(shape, settings.disk_bytes, path, exposure))
    for store in stores:
        if store.limit <= shape.nbytes:
            log.warning(
                "the %s cache will stay empty: %d tokens take %d bytes; raise %s_cache_gib",
                *(store.name, shape.tokens, shape.nbytes, store.name),
            )
    return stores
