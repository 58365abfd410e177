"""How the service is guarded and scaled."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass

from volcano_ray.core.errors import InputError
from volcano_ray.core.settings import check_range

API_KEY_VARIABLE = "VOLCANO_RAY_API_KEY"


@dataclass(frozen=True, kw_only=True)
class ServeSettings:
    replicas: int | None = None
    min_replicas: int | None = None
    max_replicas: int | None = None
    max_requests: int | None = None  # online, in one replica at once
    max_queued: int = 256
    scale_down_after: float = 300
    allow_image_host: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("replicas", "max_replicas", "max_requests", "max_queued"):
            check_range(name, getattr(self, name), 1)
        check_range("min_replicas", self.min_replicas, 0)
        check_range("scale_down_after", self.scale_down_after, 0)
        if self.replicas and (self.min_replicas is not None or self.max_replicas):
            raise InputError("give --replicas, or --min-replicas and --max-replicas, not both")
        if isinstance(self.allow_image_host, str) or any("/" in h for h in self.allow_image_host):
            raise InputError("--allow-image-host takes names such as cdn.example.org or host:8443")


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
