import numpy as np

from edge_cil_runtime.adapt.augment import augment


def test_views_repeat_by_seed_differ_from_each_other_and_keep_the_picture():
    pixels = np.tile(np.linspace(20, 200, 96).astype(np.uint8)[:, None, None], (1, 96, 3))  # the same when flipped
    views = [augment(pixels, np.random.default_rng(seed)) for seed in range(20)]
    assert np.array_equal(views[3], augment(pixels, np.random.default_rng(3)))
    assert len({view.tobytes() for view in views}) == len(views)
    for view in views:
        assert (view.shape, view.dtype) == (pixels.shape, np.uint8)
        assert np.corrcoef(view[8:-8, 8:-8].ravel(), pixels[8:-8, 8:-8].ravel())[0, 1] > 0.8
