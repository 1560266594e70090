"""Finds the device that a scheduler's id or a device node stands for."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

from exporter.model.allocation import Claim, Place
from exporter.model.snapshot import DeviceView, Snapshot

# One of several replicas of a shared device, as device plugins spell it: `ID::3`, or `card0-3`.
_REPLICA = re.compile(r"(?:::|^(card\d+)-)\d+$")


class DeviceNames:
    """Every name of a snapshot's devices. Two vendors may have the same name for different devices."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._vendors = snapshot.vendors
        self._places: defaultdict[str, list[Place]] = defaultdict(list)
        for view in snapshot.devices:
            device = view.device
            own = device.id, device.pci_address, device.name, device.uuid, *device.aliases
            names = {name.lower(): "" for name in own if name}
            names |= {name.lower(): part.id for part in device.partitions for name in part.aliases if name}
            for name, partition in names.items():
                self._places[name].append(Place(device.key, partition))

    def place_of(self, claim: Claim) -> Place | None:
        return next(filter(None, (self.find(name, claim.resource) for name in claim.names)), None)

    def find(self, name: str, resource: str = "") -> Place | None:
        """A name that could mean several devices is decided by the vendor in `resource`, or means none."""
        # A CDI name is vendor/class=device.
        kind, _, name = name.lower().rpartition("=")
        name = _REPLICA.sub(r"\1", name)
        places = self._places.get(name) or self._by_form(name)
        if len(places) > 1 or name.isdigit():
            named = self.vendors_in(f"{kind} {resource}")
            places = [place for place in places if place.device[0] in named] if named else places
        return places[0] if len(places) == 1 else None

    def vendors_in(self, resource: str) -> set[str]:
        """The vendors that a resource such as `gpu.acme.com/anvil` names."""
        words = re.split(r"[./ ]", resource.lower())
        return {vendor for vendor in self._vendors if vendor.lower() in words}

    def _by_form(self, name: str) -> list[Place]:
        places = []
        for vendor, facts in self._vendors.items():
            for form in facts.id_forms:
                pattern, template = (form, r"\g<device>") if isinstance(form, str) else form
                if match := re.fullmatch(pattern, name, re.IGNORECASE):
                    partition = match.groupdict().get("partition")
                    places += [
                        Place(place.device, partition or place.partition)
                        for place in self._places.get(match.expand(template).lower(), ())
                        if place.device[0] == vendor
                    ]
                    break
        return places


def node_prefixes(views: Iterable[DeviceView], snapshot: Snapshot) -> tuple[str, ...]:
    """How the paths of these devices' nodes begin."""
    prefixes: set[str] = set()
    for view in views:
        prefixes.update(view.device.aliases, snapshot.vendors[view.device.vendor].node_prefixes)
        for partition in view.device.partitions:
            prefixes.update(partition.aliases)
    return tuple(sorted({prefix.rstrip("0123456789") for prefix in prefixes if prefix.startswith("/dev/")}))
