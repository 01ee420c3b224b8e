"""Each camera's region, as it was last set on the page. Classes taught within it need it again after a restart."""

import logging
from contextlib import suppress

from pydantic import TypeAdapter, ValidationError

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.files import Damaged, write_atomically
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.sources.cameras import USB_PREFIX, device_path
from edge_cil_runtime.sources.frames import Region, Source
from edge_cil_runtime.sources.redaction import is_fingerprint, redact

log = logging.getLogger("edge_cil")

WHOLE_FRAME = Region(0, 0, 1, 1)
_REGIONS = TypeAdapter(dict[str, Region])


def kept_region(store: Store, source: Source) -> Region | None:
    if source.kind != "camera":
        return None
    regions = _read(store)
    if source.key not in regions and (former := regions.get(source.former_key or "")):
        regions[source.key] = former
        with suppress(EdgeCilError, OSError):  # the model may be read-only
            keep_region(store, source, former)
    region = regions.get(source.key) or _stored_by_name(regions, source)
    if region in (None, WHOLE_FRAME):
        return None
    log.info("using the region that was set on the page; to see the whole frame, give --roi 0,0,1,1")
    if source.key not in regions and source.key.startswith(USB_PREFIX):
        log.warning(
            "that region was set when USB cameras opened at 640x480; set it again, or give --camera %s:640x480",
            source.name,
        )
    return region


def keep_region(store: Store, source: Source, region: Region | None) -> None:
    if source.kind == "camera":
        with store.locked():
            regions = {key: one for key, one in _read(store).items() if key not in (source.key, source.former_key)}
            # A region that is stored by name may serve other cameras too, so it is overridden and never deleted.
            if region or _stored_by_name(regions, source):
                regions[source.key] = region or WHOLE_FRAME
            write_atomically(store.regions, _REGIONS.dump_json(regions))


def _stored_by_name(regions: dict[str, Region], source: Source) -> Region | None:
    """Earlier versions stored a region under the camera's name, in which they redacted fewer kinds of secret."""
    name = device_path(source.name)
    matches = (one for key, one in regions.items() if redact(key) == name and not is_fingerprint(key))
    return regions.get(name) or next(matches, None)


def _read(store: Store) -> dict[str, Region]:
    try:
        return _REGIONS.validate_json(store.regions.read_bytes()) if store.regions.exists() else {}
    except (ValidationError, EdgeCilError) as error:
        raise Damaged(store.regions, "it holds no regions; delete it, and set them on the page again") from error
