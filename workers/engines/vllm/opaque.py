"""A cache that Baton does not read, so that a server without prefill workers can run what no handoff carries.

Its worker has no planes and no shards. It can neither pull pages nor check a prefix hit.
"""

import logging
from collections.abc import Mapping
from typing import Any

from vllm.engine.arg_utils import EngineArgs

from transfer.pages.layout import Layout
from workers.api.vllm_options import handoff_problem
from workers.engines.vllm.connector import BatonConnector
from workers.engines.vllm.planes import CacheMap

log = logging.getLogger(__name__)

OPAQUE_CACHE = CacheMap(Layout(()), {}, {})


def needs_opaque_cache(options: Mapping[str, Any]) -> bool:
    """Without a prefix cache, and so without a move's handoff, Baton has nothing to read either."""
    if handoff_problem(options) or options.get("enable_prefix_caching") is False:
        return True
    return has_recurrent_state(EngineArgs(**options).create_model_config())


def has_recurrent_state(model_config: Any) -> bool:
    return bool(model_config.is_hybrid or model_config.is_attention_free)


def with_opaque_cache(options: Mapping[str, Any]) -> dict[str, Any]:
    """No block is used on trust, unless the options ask for that."""
    if (caching := options.get("enable_prefix_caching")) is None:
        log.warning(
            "Baton cannot check this cache's blocks, so prefix caching is off; "
            "to use them unchecked, set vLLM's option enable_prefix_caching to true"
        )
    return {**options, "enable_prefix_caching": bool(caching)}


class OpaqueConnector(BatonConnector):
    """Only counts steps and tells of admissions."""

    ranks: list[Any] = []  # noqa: RUF012

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        from vllm.config.kv_transfer import KVCacheAccess

        return KVCacheAccess.IN_PROCESS

    def register_kv_caches(self, kv_caches: Any) -> None: ...

    def get_handshake_metadata(self) -> None: ...  # type: ignore[override]

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Any) -> None: ...

    def wait_for_save(self) -> None: ...
