"""Test inputs: pictures that the code draws itself, and that are the same on every machine."""

import numpy as np

PROBES = 4


def probe_pictures(size: int) -> np.ndarray:
    """Return [PROBES, size, size, 3] pictures of overlapping discs, which give activations much like a photo's."""
    random = np.random.RandomState(0)  # numpy never changes this generator's sequence
    rows, columns = np.ogrid[:size, :size]
    pictures = np.empty((PROBES, size, size, 3), np.uint8)
    for index, picture in enumerate(pictures):
        tint = random.randint(0, 128, 3)
        picture[:] = tint
        for _ in range(6 * 3**index):
            row, column = random.randint(0, size, 2)
            radius = random.randint(1, 2 + size // (2 + 2 * index))
            picture[(rows - row) ** 2 + (columns - column) ** 2 <= radius**2] = tint + random.randint(0, 128, 3)
    # Add noise, as a photo has. On flat colour, the smallest rounding error moves an embedding far.
    return (pictures + random.randint(-20, 21, pictures.shape)).clip(0, 255).astype(np.uint8)


def empty_pictures(size: int) -> np.ndarray:
    """Return [16, size, size, 3] flat and noisy pictures, as a covered, overexposed or failing sensor gives."""
    random = np.random.RandomState(0)
    colours = [(0, 0, 0), (128, 128, 128), (255, 255, 255), (200, 60, 50), (60, 170, 70), (50, 70, 200), (220, 200, 80)]
    flat = [np.full((size, size, 3), colour) for colour in colours]
    noisy = [
        random.normal(level, sigma, (size, size, channels)).repeat(3 // channels, axis=2)
        for level, sigma, channels in [
            *[(20, 3, 3), (128, 3, 3), (60, 10, 3), (190, 10, 3), (128, 25, 3), (128, 80, 3)],
            *[(128, 5, 1), (128, 25, 1), (128, 80, 1)],
        ]
    ]
    return np.clip(flat + noisy, 0, 255).astype(np.uint8)
