"""How sure a mean over seeds is."""

import numpy as np

# Student's t at 97.5%, by degrees of freedom from 1.
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


def half_interval(values: np.ndarray) -> np.ndarray:
    """Half the width of the 95% confidence interval of the mean along axis 0. Needs two rows."""
    freedom = len(values) - 1
    # Beyond the table, the series in 1 / freedom is right to three places.
    t = _T[freedom - 1] if freedom <= len(_T) else 1.96 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3
    return t * values.std(axis=0, ddof=1) / np.sqrt(len(values))
