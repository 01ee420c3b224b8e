"""A fixed camera's empty scene: each pixel's mean colour and its variance, compared under the present light.

A moving belt is a background with a large variance. All arrays are float32, and [3, height, width] unless noted.
"""

from dataclasses import dataclass

import numpy as np

from edge_cil_runtime.sources.opencv import opencv

DARK = 16.0  # grey levels that are added before a ratio is taken, so that noise in the dark stays small
FLOOR = np.array([0.035, 0.016, 0.016], np.float32)[:, None, None] ** 2  # the least variance of a residual
SHADOW, GLARE = -1.0, 0.5  # the range of log brightness that a local change of light can explain
LIGHT_WINDOW = 15  # pixels; a change of light is smooth at this scale, and an object's outline is not
TEXTURE_WINDOW = 17
TINT = 0.06  # the change of colour that may come with a unit change of log brightness
WHITE_BALANCE = 1.35  # the most by which one channel's gain may differ from the mean gain
MEMORY = 5.0  # seconds over which the background is averaged
MOVED = 0.12  # the background itself has begun to move when this fraction of it shows its own texture, shifted


@dataclass(frozen=True)
class Comparison:
    frame: np.ndarray
    gain: np.ndarray  # [3, 1, 1]: the exposure and the white balance
    expected: np.ndarray  # the background at that gain
    residual: np.ndarray  # log brightness and two colour differences, less the local light
    distance: np.ndarray  # [height, width]: the squared residual, in variances
    colourless: np.ndarray  # [height, width] bool: a shadow or a glare could look like this


class Background:
    def __init__(self, frame: np.ndarray) -> None:
        self._mean = frame.copy()
        self._variance = np.zeros_like(frame)
        self._previous = frame
        self._samples = 1.0  # independent frames in the average

    def compare(self, frame: np.ndarray, free: np.ndarray) -> Comparison:
        """`free` marks the pixels that were background in the last frame."""
        seen = self._compare(frame, self._gain(frame, free))
        return self._compare(frame, seen.gain) if self._allow_for_motion(seen, free) else seen

    def learn(self, seen: Comparison, free: np.ndarray, seconds: float) -> None:
        """Learn only from the `free` pixels, so that a thing that stops never fades into the background."""
        weight = free.astype(np.float32)
        # A belt that stands still shows nothing new. Learning from it would forget how it looks when it runs.
        change = smooth(residual(seen.frame, self._previous)[0] ** 2, TEXTURE_WINDOW, weight)
        novelty = np.minimum(1, (change + FLOOR[0]) / (self._variance[0] + FLOOR[0]))
        self._samples += float(novelty[::4, ::4].mean())
        rate = novelty * np.float32(max(min(seconds / MEMORY, 0.1), 1 / self._samples))
        self._mean += rate * weight * (seen.frame / seen.gain - self._mean)
        squares = np.minimum(seen.residual**2, 12 * (self._variance + FLOOR))
        self._variance += rate * (smooth(squares, 9, weight, self._variance) - self._variance)
        self._previous = seen.frame

    def replace(self, seen: Comparison, where: np.ndarray, frame: np.ndarray) -> None:
        """Make these pixels of `frame` the background at once."""
        self._mean[:, where] = (frame / seen.gain)[:, where]

    def _gain(self, frame: np.ndarray, free: np.ndarray) -> np.ndarray:
        now, mean = frame[:, ::4, ::4], self._mean[:, ::4, ::4]
        usable = free[::4, ::4] & (now.max(0) < 250)
        ratios = np.log((now + 1) / (mean + 1))
        ratios = ratios[:, usable] if usable.mean() > 0.05 else ratios.reshape(3, -1)
        # The densest third of the ratios is the background's, even when a new object covers most of the zone.
        brightness = ratios.mean(0)
        order = np.argsort(brightness)
        count = max(1, len(order) // 3)
        first = np.argmin(brightness[order[count - 1 :]] - brightness[order[: len(order) - count + 1]])
        gain = np.median(ratios[:, order[first : first + count]], axis=1)
        limit = np.log(WHITE_BALANCE)
        return np.exp(np.clip(gain, gain.mean() - limit, gain.mean() + limit)).astype(np.float32)[:, None, None]

    def _compare(self, frame: np.ndarray, gain: np.ndarray) -> Comparison:
        expected = np.minimum(self._mean * gain, 255)
        difference = residual(frame, expected)
        brightness, variance = difference[0], self._variance + FLOOR
        colour = (difference[1:] ** 2 / (variance[1:] + (TINT * brightness) ** 2)).sum(0)
        colourless = (colour < 6) & (brightness > SHADOW) & (brightness < GLARE)
        lit = colourless
        for _ in range(2):  # the second round leaves out the grey objects that the first has found
            light = smooth(brightness, LIGHT_WINDOW, lit.astype(np.float32))
            unexplained = np.minimum(brightness**2, (brightness - light) ** 2) / variance[0]
            lit = colourless & (unexplained < 4)
        difference[0] -= light
        return Comparison(frame, gain, expected, difference, unexplained + colour, colourless)

    def _allow_for_motion(self, seen: Comparison, free: np.ndarray) -> bool:
        """When a belt first moves, take the variance of its texture as the variance of its pixels."""
        differs = (seen.distance > 4) & free
        if differs.mean() < MOVED / 3:
            return False
        usual, now = smooth(seen.expected, TEXTURE_WINDOW), smooth(seen.frame, TEXTURE_WINDOW)
        texture = smooth(residual(seen.expected, usual) ** 2, TEXTURE_WINDOW)
        ratio = smooth(residual(seen.frame, now)[0] ** 2, TEXTURE_WINDOW) / (texture[0] + 1e-6)
        alike = (residual(now, usual) ** 2 < texture + FLOOR).all(0) & (ratio > 0.4) & (ratio < 2.5)
        shifted = alike & (smooth(differs.astype(np.float32), TEXTURE_WINDOW) > 0.1)
        if shifted.mean() < MOVED:
            return False
        typical = np.median(texture[:, shifted], axis=1)[:, None, None]
        moving = smooth(shifted.astype(np.float32), 2 * TEXTURE_WINDOW + 1) > 0.02
        self._variance = np.maximum(self._variance, 2 * np.clip(texture, typical, 2 * typical) * moving)
        self._samples = min(self._samples, 3.0)
        return True


def residual(frame: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the log ratio of brightness, and the red-green and blue-yellow differences at equal brightness."""
    now, usual = frame.sum(0) / 3, expected.sum(0) / 3
    red, green, blue = (frame - expected * ((now + 1) / (usual + 1))) / (np.maximum(now, usual) + 2 * DARK)
    return np.stack([np.log((now + DARK) / (usual + DARK)), (red - green) / 2, (2 * blue - red - green) / 4])


def smooth(
    planes: np.ndarray, window: int, weight: np.ndarray | None = None, default: np.ndarray | float = 0.0
) -> np.ndarray:
    """Average one plane or several over a square window. Where it holds no weight, the result is `default`."""
    if weight is not None:
        return (smooth(planes * weight, window) + 1e-3 * default) / (smooth(weight, window) + np.float32(1e-3))
    if planes.ndim == 3:
        return np.stack([smooth(plane, window) for plane in planes])
    return opencv().blur(planes, (window, window))
