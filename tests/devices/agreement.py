"""How close another runtime must come to PyTorch."""

import numpy as np


def assert_agrees(found, expected, *, half):
    """By verification's own limits: the largest error, or in half precision the RMS of the upper-quartile token."""
    errors = (found - expected) / expected.std()
    if half:
        assert np.quantile(np.sqrt(np.mean(errors**2, axis=-1)), 0.75) < 0.1
    else:
        assert np.abs(errors).max() < 2e-3
