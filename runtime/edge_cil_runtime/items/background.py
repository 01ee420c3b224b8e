"""A fixed camera's empty scene: each pixel's mean and variance, compared under the present light.

A moving belt is a background with a large variance. Arrays are planes, as `shrink` makes them.
"""

from dataclasses import dataclass

import numpy as np

from edge_cil_runtime.items.planes import DARK, bare, brightness, grown, regions, residual, smooth
from edge_cil_runtime.sources.opencv import opencv

# The least variance of brightness, of the two colour differences, and of detail.
FLOOR = np.array([0.03, 0.01, 0.01, 0.15], np.float32)[:, None, None] ** 2
CODEC = 0.28**2  # a video codec may smooth away this much detail, as a variance
SHAKE = 0.08  # the deviation beside an edge of the background, as a fraction of the edge's contrast
TONE = 0.3  # exposure does not scale bright and dark places quite alike
TAIL = 5.5  # distances are scaled so that 98% of the background stays below this

SHADOW, GLARE = -1.3, 0.65  # the range of log brightness that a local change of light can explain
TINT = 0.025  # the change of colour that may come with a unit change of log brightness
LIGHT_WINDOW, TINT_WINDOW = 21, 31  # light is smooth at these scales, and an object's outline is not
BAND = 0.2  # the least change of log brightness in a band of light or shadow
WHITE_BALANCE = 1.35  # the most by which one channel's gain may differ from the mean gain
SATURATED = 245

MEMORY = 5.0  # seconds over which the background is averaged
BUSY = 6.0  # a place that keeps changing for this many seconds, and is never free, is background after all
TEXTURE_WINDOW = 17
MOVED = 0.12  # the background itself has begun to move when this fraction of it shows its own texture, shifted


@dataclass(frozen=True)
class Comparison:
    frame: np.ndarray
    gain: np.ndarray  # [4, 1, 1]: the exposure with the white balance, and the sharpness
    expected: np.ndarray  # the background at that gain
    shade: np.ndarray  # one plane: the log ratio of the frame's brightness to the background's
    residual: np.ndarray  # brightness, two colour differences and detail, less what the local light explains
    colour: np.ndarray  # one plane: the squared difference in colour, in variances
    distance: np.ndarray  # one plane: the same for the whole residual
    roughness: np.ndarray  # one plane: the background's variance of brightness, in units of the least


class Background:
    def __init__(self, frame: np.ndarray) -> None:
        self._mean = frame.copy()
        self._variance = np.zeros_like(frame)
        self._covariance = np.diag(FLOOR[:3, 0, 0])  # of the whole scene's brightness and colour
        self._unmix = np.eye(3, dtype=np.float32)  # removes the colour that comes with brightness, as in wood's grain
        self._tail = 1.0  # how much further a rough texture strays than its variance suggests
        self._samples = 1.0  # independent frames in the average
        self._exposure = 0.0  # the last frame's, as a log ratio
        self._previous = frame
        self._busy = np.zeros_like(frame[0])  # seconds of change since each pixel was last free
        self._find_edges()

    def compare(self, frame: np.ndarray, free: np.ndarray) -> Comparison:
        """`free` marks the pixels that were background in the last frame."""
        seen = self._compare(frame, self._gain(frame, free))
        return self._compare(frame, seen.gain) if self._allow_for_motion(seen, free) else seen

    def learn(self, seen: Comparison, free: np.ndarray, seconds: float) -> None:
        """Learn only from the `free` pixels, so that a thing that stops never fades into the background."""
        change = np.log((brightness(seen.frame) + DARK) / (brightness(self._previous) + DARK)) ** 2
        self._busy = ~free * (self._busy + np.float32(min(seconds, 1)) * (smooth(change, 5) > 4 * FLOOR[0]))
        free = free | (self._busy > BUSY)
        # A belt that stands still shows nothing new. Learning from it would forget how it looks when it runs.
        novelty = np.minimum(1, (smooth(change, TEXTURE_WINDOW, free) + FLOOR[0]) / (self._variance[0] + FLOOR[0]))
        self._samples += float(novelty[::4, ::4].mean())
        rate = novelty * np.float32(max(min(seconds / MEMORY, 0.1), 1 / self._samples))
        # Bounded steps keep the objects that were missed from spoiling the background, and so hiding others.
        self._mean += rate * free / np.maximum(1, np.sqrt(seen.distance / 6)) * (seen.frame / seen.gain - self._mean)
        local = smooth(seen.residual**2, 11, free, self._variance)
        self._variance += rate * np.minimum(local - self._variance, 1.5 * (self._variance + FLOOR))
        self._learn_texture(seen, free, float(rate[::4, ::4].mean()))
        self._mean *= seen.gain ** min(1, seconds / MEMORY)
        self._previous = seen.frame
        self._find_edges()

    def replace(self, where: np.ndarray, frame: np.ndarray) -> None:
        """Make these pixels of a frame, at a gain of 1, the background at once."""
        np.copyto(self._mean, frame, where=where)
        self._find_edges()

    def _learn_texture(self, seen: Comparison, free: np.ndarray, rate: float) -> None:
        """Update what holds for the whole scene."""
        usual = (free & (seen.distance < 12))[::3, ::3]
        if not usual.any():
            return
        tail = self._tail * float(np.quantile(smooth(seen.distance, 5)[::3, ::3][free[::3, ::3]], 0.98)) / TAIL
        self._tail = max(1.0, self._tail + min(1, 3 * rate) * (tail - self._tail))
        samples = np.linalg.inv(self._unmix) @ seen.residual[:3, ::3, ::3][:, usual]
        self._covariance += rate * (samples @ samples.T / usual.sum() + np.diag(FLOOR[:3, 0, 0]) - self._covariance)
        factor = np.linalg.cholesky(self._covariance)
        self._unmix = np.linalg.inv(factor / factor.diagonal()).astype(np.float32)

    def _find_edges(self) -> None:
        cv2, level = opencv(), np.log(brightness(self._mean) + DARK)
        self._shake = (SHAKE * cv2.morphologyEx(level, cv2.MORPH_GRADIENT, None)) ** 2
        self._tones = (TONE * (level - level.mean())) ** 2

    def _gain(self, frame: np.ndarray, free: np.ndarray) -> np.ndarray:
        now, mean = (smooth(one[:, ::2, ::2], 3)[:, ::2, ::2] for one in (frame, self._mean))
        usable = free[::4, ::4] & (now[:3].max(0) < SATURATED)
        ratios = np.log((now + 1) / (mean + 1))
        ratios = ratios[:, usable] if usable.mean() > 0.05 else ratios.reshape(4, -1)
        # The densest fifth of the ratios is the background's, even when a new object covers most of the zone. A large
        # shadow is as dense, so the last exposure is preferred.
        levels = brightness(ratios)
        order, count = np.argsort(levels), max(1, len(levels) // 5)
        low, high = levels[order[: len(order) - count + 1]], levels[order[count - 1 :]]
        jump = np.clip(np.abs((low + high) / 2 - self._exposure) / 0.15 - 1, 0, 1)
        first = np.argmin((high - low + 0.02) * (1 + 3 * jump))
        gain = np.sort(ratios[:, order[first : first + count]])[:, count // 2]
        self._exposure, limit = float(gain[:3].mean()), np.log(WHITE_BALANCE)
        gain[:3] = np.clip(gain[:3], self._exposure - limit, self._exposure + limit)
        return np.exp(gain)[:, None, None]

    def _compare(self, frame: np.ndarray, gain: np.ndarray) -> Comparison:
        expected = np.minimum(self._mean * gain, 255)
        difference, variance = residual(frame, expected), self._variance + FLOOR
        shade, tint = difference[0].copy(), difference[1:]
        variance[0] += self._shake + self._tones * np.log(gain[:3].mean()) ** 2
        variance[1:3] += (TINT * shade) ** 2

        # A plain object on a rough belt may differ from it in nothing but detail.
        detail = np.log((frame[3] + 1) / (expected[3] * np.exp(np.minimum(shade, 0)) + 1))
        detail *= frame[:3].max(0) < SATURATED
        plain = np.minimum(detail, 0) ** 2 / np.maximum(variance[3], CODEC)

        # The local light is the mean shade of the pixels that have kept their colour. The second round leaves out
        # the grey objects that the first has found.
        lit = ((tint**2 / variance[1:3]).sum(0) + plain < 9) & (shade > SHADOW) & (shade < GLARE)
        light = smooth(shade, LIGHT_WINDOW, lit)
        light = smooth(shade, LIGHT_WINDOW, lit & (np.minimum(shade**2, (shade - light) ** 2) < 5 * variance[0]))
        difference[0] -= light
        difference[0][lit & _in_band(shade, lit & (shade**2 > 4 * variance[0]))] = 0
        unexplained = np.minimum(shade**2, difference[0] ** 2) / variance[0]

        tint *= np.exp(-0.7 * np.minimum(light, 0))  # a shadow weakens the colours that it falls on
        tinted = ((tint**2 / variance[1:3]).sum(0) < 25) & (difference[0] ** 2 < 5 * variance[0])
        tint -= smooth(tint, TINT_WINDOW, tinted)
        difference = (self._unmix @ difference.reshape(3, -1)).reshape(difference.shape)
        colour = (difference[1:] ** 2 / (variance[1:3] + (self._unmix[1:, :1, None] * light) ** 2)).sum(0)
        whole, distance = np.concatenate([difference, detail[None]]), unexplained + colour + plain
        roughness = 1 + self._variance[0] / FLOOR[0]
        return Comparison(frame, gain, expected, shade, whole, colour / self._tail, distance / self._tail, roughness)

    def _allow_for_motion(self, seen: Comparison, free: np.ndarray) -> bool:
        """When a belt first moves, take the mean and variance of its texture as those of its pixels. Tell if it has."""
        differs = smooth(seen.residual[0] ** 2 > 3 * (self._variance[0] + FLOOR[0]), TEXTURE_WINDOW) > 0.25
        if (differs & free).mean() < MOVED:
            return False
        # Unlike an object, a shifted texture keeps its local mean and its local variance.
        usual, now = smooth(seen.expected[:3], TEXTURE_WINDOW), smooth(seen.frame[:3], TEXTURE_WINDOW)
        texture = smooth(residual(seen.expected, usual) ** 2, TEXTURE_WINDOW)
        ratio = smooth(residual(seen.frame, now)[0] ** 2, TEXTURE_WINDOW) / (texture[0] + 1e-6)
        shifted = differs & (residual(now, usual) ** 2 < texture + FLOOR[:3]).all(0) & (ratio > 0.4) & (ratio < 2.5)
        if shifted.mean() < MOVED:
            return False
        guess = bare(seen.frame)
        old, new = (smooth((residual(seen.frame, one) ** 2 / FLOOR[:3]).sum(0), 5) for one in (seen.expected, guess))
        self.replace(new < np.minimum(1.5 * old, 20 * np.median(new[shifted])), guess / seen.gain)
        change = smooth(seen.residual[0] ** 2, 5)
        moving = regions(grown(change > 0.1 * np.median(change[shifted]), 3))[0] > 0
        typical = 2.5 * np.median(self._compare(seen.frame, seen.gain).residual[:, shifted] ** 2, axis=1)
        self._variance = np.maximum(self._variance, typical[:, None, None] * grown(moving, 7))
        self._samples = 4.0  # these are estimates, so learn fast
        return True


def _in_band(shade: np.ndarray, changed: np.ndarray) -> np.ndarray:
    """Mark each band of shade or light that crosses the whole zone, with its edges, which may be sharp."""
    marked, size = np.zeros_like(changed), np.array(changed.shape[::-1])
    for band in (changed & (shade < -BAND), changed & (shade > BAND)):
        if not ((band[0].any() and band[-1].any()) or (band[:, 0].any() and band[:, -1].any())):
            continue
        labels, stats = regions(band)
        for label in np.flatnonzero((stats[1:, 2:4] == size).any(1)) + 1:
            level = float(np.median(shade[labels == label]))
            marked |= grown(labels == label, LIGHT_WINDOW) & (np.abs(shade - level / 2) < 0.8 * abs(level))
    return marked
