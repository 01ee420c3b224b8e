"""Each camera's region, as it was last set on the page. Classes taught within it need it again after a restart."""

import logging

from pydantic import TypeAdapter, ValidationError

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.files import Damaged, write_atomically
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.sources.cameras import device_path
from edge_cil_runtime.sources.frames import Region, Source

log = logging.getLogger("edge_cil")

_REGIONS = TypeAdapter(dict[str, Region])


def kept_region(store: Store, source: Source) -> Region | None:
    region = _read(store).get(device_path(source.name)) if source.kind == "camera" else None
    if region:
        log.info("seeing the region that was set on the page; --roi 0,0,1,1 sees the whole frame")
    return region


def keep_region(store: Store, source: Source, region: Region | None) -> None:
    if source.kind == "camera":
        with store.locked():
            regions = {name: one for name, one in {**_read(store), device_path(source.name): region}.items() if one}
            write_atomically(store.regions, _REGIONS.dump_json(regions))


def _read(store: Store) -> dict[str, Region]:
    try:
        return _REGIONS.validate_json(store.regions.read_bytes()) if store.regions.exists() else {}
    except (ValidationError, EdgeCilError) as error:
        raise Damaged(store.regions, "it holds no regions; delete it, and set them on the page again") from error
