"""The small float32 planes on which objects are found. Every size in pixels in this package's finder refers to them."""

import numpy as np

from edge_cil_runtime.sources.opencv import opencv

PIXELS = 160 * 120  # a frame is shrunk to about this many
DARK = 16.0  # grey levels that are added before a ratio is taken, so that noise in the dark stays small


def shrink(picture: np.ndarray) -> np.ndarray:
    """Return [4, height, width]: red, green and blue, and the strength of the detail that shrinking removes."""
    cv2, (height, width) = opencv(), picture.shape[:2]
    scale = min(1.0, (PIXELS / (width * height)) ** 0.5)
    width, height = max(1, round(width * scale)), max(1, round(height * scale))
    # Averaging is fast only when it halves.
    if scale < 0.25:
        picture = cv2.resize(picture, (4 * width, 4 * height))
    double = cv2.resize(picture, (2 * width, 2 * height))
    grey = cv2.cvtColor(double, cv2.COLOR_RGB2GRAY)
    small, detail = (
        cv2.resize(one, (width, height), interpolation=cv2.INTER_AREA).astype(np.float32)
        for one in (double, cv2.absdiff(grey, cv2.blur(grey, (3, 3))))
    )
    return np.stack([*(cv2.GaussianBlur(plane, (3, 3), 0.6) for plane in cv2.split(small)), smooth(detail, 3)])


def residual(frame: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the log ratio of brightness, and the red-green and blue-yellow differences at equal brightness."""
    now, usual = brightness(frame), brightness(expected)
    red, green, blue = (frame[:3] - expected[:3] * ((now + 1) / (usual + 1))) / (np.maximum(now, usual) + 2 * DARK)
    return np.stack([np.log((now + DARK) / (usual + DARK)), (red - green) / 2, (2 * blue - red - green) / 4])


def brightness(frame: np.ndarray) -> np.ndarray:
    return (frame[0] + frame[1] + frame[2]) * (1 / 3)


def smooth(
    planes: np.ndarray, window: int, where: np.ndarray | None = None, default: np.ndarray | float = 0.0
) -> np.ndarray:
    """Average one plane or several over a square window. If that holds no pixel of `where`, give `default`."""
    if where is not None:
        weight = where.astype(np.float32)
        return (smooth(planes * weight, window) + 1e-3 * default) / (smooth(weight, window) + 1e-3)
    if planes.ndim == 3:
        return np.stack([smooth(plane, window) for plane in planes])
    return opencv().blur(planes.astype(np.float32, copy=False), (window, window))


def grown(mask: np.ndarray, window: int) -> np.ndarray:
    return opencv().dilate(mask.view(np.uint8), np.ones((window, window), np.uint8)).view(bool)


def regions(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fill a mask's holes and cut its threads. Return each pixel's region, and each region's x, y, size and area.

    Region 0 is all that lies outside the mask.
    """
    cv2, filled = opencv(), mask.astype(np.uint8)
    outlines, _ = cv2.findContours(filled, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    cv2.drawContours(filled, outlines, -1, 1, cv2.FILLED)
    filled = cv2.morphologyEx(filled, cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
    return cv2.connectedComponentsWithStats(filled, connectivity=4)[1:3]


def means(labels: np.ndarray, where: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Average a plane over each region's pixels in `where`."""
    count, chosen = labels.max() + 1, labels[where]
    return np.bincount(chosen, values[where], count) / np.maximum(1, np.bincount(chosen, minlength=count))


def bare(frame: np.ndarray) -> np.ndarray:
    """Return a guess at the scene without its objects and its texture: the median of a wide window."""
    cv2, levels = opencv(), np.array([1, 1, 1, 8], np.float32)[:, None, None]  # OpenCV's wide median needs bytes
    coarse = np.minimum(smooth(frame, 3)[:, ::3, ::3] * levels, 255).round().astype(np.uint8)
    # Mirrored, so that an object at the edge does not fill the window.
    medians = (cv2.medianBlur(np.pad(plane, 13, "symmetric"), 27)[13:-13, 13:-13] for plane in coarse)
    return np.stack([cv2.resize(plane.astype(np.float32), frame.shape[:0:-1]) for plane in medians]) / levels


def opened(mask: np.ndarray, window: int) -> np.ndarray:
    """Return the parts of a mask into which a disc of this diameter fits."""
    cv2 = opencv()
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (window, window))
    return cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, disc).view(bool)
