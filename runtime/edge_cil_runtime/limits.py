"""Limits on input. What exceeds them is refused before any work is spent on it."""

MAX_PIXELS = 120_000_000
MAX_PIXELS_BY_FORMAT = dict.fromkeys(("WEBP", "AVIF", "HEIF"), 65_000_000)  # their decoders hold several copies
MAX_SIDE = 65_535
MAX_IMAGE_BYTES = 256 * 2**20
MAX_TABLE_BYTES = 256 * 2**20
MAX_NAME_LENGTH = 200
MAX_CLASSES = 10_000
MAX_KEPT_PHOTOS = 50_000  # a model learns from further photos, but does not keep them
MAX_SCENES = 200  # photos with boxes in one model; each takes 1.5 MB, and adds to the time of every fit
MAX_BOXES = 300  # in one taught photo
MAX_FOUND = 100  # objects in one answer of the detector; the weakest are left out
DEFAULT_THRESHOLD = 0.5  # the detector leaves out objects that it is less certain of
