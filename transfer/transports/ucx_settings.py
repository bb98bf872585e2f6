"""Sets up UCX, under NIXL, from the hardware. It asks nobody for a token, and encrypts nothing."""

from collections.abc import MutableMapping

from transfer.protocol.settings import HandoffSettings
from transfer.rpc.host import can_lock_memory, is_loopback, rdma_ports

_DEVICES = "UCX_NET_DEVICES"
DEFAULTS = {
    # In bytes. Otherwise the registrations of unmapped memory can pile up. vLLM sets the same beside NIXL.
    "UCX_RCACHE_MAX_UNRELEASED": "1024",
}
GPU_DEFAULTS = {
    # Otherwise UCX reads from another GPU directly only where it finds NVLink, and by TCP elsewhere.
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
    # This cache never lets go of a peer's memory, which a dead peer's replacement needs.
    "UCX_CUDA_IPC_CACHE": "n",
}


def set_up_ucx(settings: HandoffSettings, on_gpu: bool, environ: MutableMapping[str, str]) -> bool:
    """Set UCX's variables, without which it listens on every interface. Returns whether it may use RDMA."""
    for name, value in (DEFAULTS | GPU_DEFAULTS if on_gpu else DEFAULTS).items():
        environ.setdefault(name, value)
    if not (wanted := environ.get(_DEVICES)) and not is_loopback(settings.host):
        wanted = "all"
    # On one host, RDMA serves only GPUs that cannot reach each other. Where it could not lock their pages,
    # it would keep NIXL from starting.
    allowed = wanted or ("all" if on_gpu and can_lock_memory() else "lo")
    forced = settings.transport == "nixl"
    ports = [port for port in rdma_ports() if _allows(allowed, port)]
    if settings.credentials.tls and not forced:
        ports = []
    # `auto` never uses NIXL's TCP between hosts, so that stays on loopback whatever the variable says.
    environ[_DEVICES] = wanted if forced and wanted else ",".join([*ports, "lo"])
    return bool(ports)


def _allows(devices: str, port: str) -> bool:
    """`devices` is `all`, a list, or `^` and a list of those to leave out."""
    names = {name.strip() for name in devices.removeprefix("^").split(",")}
    return names.isdisjoint({"all", port, port.partition(":")[0]}) == devices.startswith("^")
