"""`DelayedSGD`'s update and prediction in one pass over memory. Imported on first use, as it loads Numba."""

import numpy as np

from fewfire._numba_cache import compiled


@compiled
def update_and_predict(
    weights: np.ndarray,
    grad: np.ndarray,
    velocity: np.ndarray,
    change: np.ndarray | None,
    ahead: np.ndarray,
    factors: np.ndarray,
) -> None:
    """The prediction `ahead` follows the weights' `change`, or their velocity if that is None.

    `factors` has the weights' type, so that the arithmetic stays in that type.
    """
    weight_decay, momentum, of_velocity, of_grad, reach = factors
    for i in range(len(weights)):
        g = grad[i] + weight_decay * weights[i]
        direction = velocity[i] = momentum * velocity[i] + g
        step = of_velocity * direction + of_grad * g
        if change is not None:
            direction = change[i] = step
        moved = weights[i] = weights[i] + step
        ahead[i] = moved + reach * direction
