"""The paper's equations. Each takes numbers or arrays, and gives NaN where it is undefined."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]


def ratio(top: ArrayLike, bottom: ArrayLike) -> Floats:
    quotient: Floats = np.divide(top, np.where(np.equal(bottom, 0), np.nan, bottom))
    return quotient


def aes(accuracy: ArrayLike, length: ArrayLike, base_accuracy: ArrayLike, base_length: ArrayLike) -> Floats:
    """Eq. 10, the Accuracy-Efficiency Score."""
    shorter, better = 1 - ratio(length, base_length), ratio(accuracy, base_accuracy) - 1
    score: Floats = shorter + np.where(better >= 0, 3, 5) * better
    return score


def reach_redundancy(until_answer: ArrayLike, redundant: ArrayLike, length: ArrayLike) -> tuple[Floats, Floats, Floats]:
    """Arrival, redundancy, and the harmonic mean of their complements, from counts of sentences.

    With a trace's own length this is Eq. 6. With the base model's mean length it is Eq. 11.
    """
    arrival, redundancy = np.minimum(ratio(until_answer, length), 1), np.minimum(ratio(redundant, length), 1)
    early, lean = 1 - arrival, 1 - redundancy
    return arrival, redundancy, 2 * early * lean / np.maximum(early + lean, 1e-12)


def mqi(level: ArrayLike, length: ArrayLike, base_length: ArrayLike) -> Floats:
    """Eq. 7. Table A8 applies it to the means of level and length."""
    return ratio(np.multiply(level, base_length), length)
