"""Which network devices UCX, under NIXL, may use. It asks nobody for a token, and encrypts nothing."""

from collections.abc import MutableMapping
from pathlib import Path

from transfer.protocol.settings import HandoffSettings
from transfer.rpc.host import has_rdma, is_loopback

_VARIABLE = "UCX_NET_DEVICES"


def rdma_ports() -> list[str]:
    """As UCX names them."""
    ports = Path("/sys/class/infiniband").glob("*/ports/*") if has_rdma() else ()
    return sorted(f"{port.parents[1].name}:{port.name}" for port in ports)


def choose_devices(settings: HandoffSettings, environ: MutableMapping[str, str]) -> bool:
    """Set UCX's variable, without which it listens on every interface. Returns whether it may use RDMA."""
    wanted = environ.get(_VARIABLE) or ("lo" if is_loopback(settings.host) else "all")
    if settings.transport == "nixl":
        environ[_VARIABLE] = wanted
        return has_rdma()
    # `auto` never uses NIXL's TCP between hosts, so that stays on loopback whatever the variable says.
    ports = [] if settings.credentials.tls else [port for port in rdma_ports() if _allows(wanted, port)]
    environ[_VARIABLE] = ",".join([*ports, "lo"])
    return bool(ports)


def _allows(devices: str, port: str) -> bool:
    """`devices` is `all`, a list, or `^` and a list of those to leave out."""
    names = {name.strip() for name in devices.removeprefix("^").split(",")}
    return names.isdisjoint({"all", port, port.partition(":")[0]}) == devices.startswith("^")
