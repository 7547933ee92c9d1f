"""From the settings' entries for HTTP engines to the workers that the coordinator is told of."""

import os
from typing import Any

from msgspec.structs import replace

from fleet.schema.fields import fields_of
from fleet.schema.settings import Settings
from fleet.schema.tree import ConfigNode
from fleet.schema.workers import WorkerOptions
from fleet.settings.access import check_ca_file, header_safe
from ipc.addresses import Address, AddressError, parse_addresses
from ipc.workers import Role, WorkerSpec

_ROLES: dict[str, Role] = {"upstreams": "any", "prefill": "context", "decode": "generation"}


def worker_template(options: WorkerOptions, settings: Settings, node: ConfigNode) -> WorkerSpec:
    """All of a worker but its id, address and role."""
    names = fields_of(WorkerOptions).keys() & WorkerSpec.__struct_fields__
    values: dict[str, Any] = {name: getattr(options, name) for name in names}
    values["dialect"] = options.dialect or settings.dialect
    values["dp_aware"] = settings.dp_aware if options.dp_aware is None else options.dp_aware
    if options.api_key_env:
        if options.api_key is not None:
            raise node.error("set api_key or api_key_env, not both")
        values["api_key"] = os.environ.get(options.api_key_env)
        if not values["api_key"]:
            # Not named here: people paste the key itself into this field.
            raise node.find("api_key_env").error("the variable that api_key_env names is not set")
    if values["api_key"] is not None:
        values["api_key"] = header_safe(values["api_key"], node.find("api_key"), "an engine's API key")
    if options.ca_file:
        check_ca_file(options.ca_file, node.find("ca_file"))
    return WorkerSpec(id="", **values)


def upstream_workers(settings: Settings, tree: ConfigNode, warnings: list[str]) -> tuple[WorkerSpec, ...]:
    workers: dict[Address, tuple[WorkerSpec, ConfigNode]] = {}
    ids: set[str] = set()
    for key, role in _ROLES.items():
        for index, entry in enumerate(getattr(settings, key)):
            node = tree.find(key, index)
            template = worker_template(entry, settings, node)
            try:
                addresses = parse_addresses(entry.url)
            except AddressError as error:
                raise node.find("url").error(str(error)) from None
            if entry.id is not None and len(addresses) > 1:
                raise node.error(f"`id` names one engine, but the url stands for {len(addresses)}")
            for address in addresses:
                name = address.name if entry.id is None else header_safe(entry.id, node.find("id"), "id")
                worker = replace(
                    template,
                    id=name,
                    role=role,
                    url=address.url,
                    dp_rank=address.dp_rank,
                    dp_aware=template.dp_aware and address.dp_rank is None,
                )
                if address.identity in workers:
                    first, place = workers[address.identity]
                    if replace(first, id=name, url=worker.url) != worker:
                        raise node.error(f"{address.name} is also at {place.where}, with another role or other options")
                    warnings.append(f"{node.where}: {address.name} is listed twice, and counts once")
                elif name in ids:
                    raise node.error(f"two engines are named {name}; give one of them an `id`")
                else:
                    workers[address.identity] = worker, node
                    ids.add(name)
    for address, (_, node) in workers.items():
        if address.dp_rank is not None and Address(address.url) in workers:
            raise node.error(f"{address.name} is one rank of an engine that is also listed as a whole")
    return tuple(worker for worker, _ in workers.values())
