import numpy as np
import pytest

from mbt_runner.report.bootstrap import Bootstrap, interval, within_noise
from mbt_runner.report.equations import aes, reach_redundancy


def test_aes_weighs_a_loss_more_than_a_gain_and_needs_a_base_that_scores():
    assert aes(60, 50, 50, 100) == pytest.approx(0.5 + 3 * 0.2)
    assert aes(40, 50, 50, 100) == pytest.approx(0.5 - 5 * 0.2)
    assert np.isnan(aes(40, 50, 0, 100))


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ((4, 2, 10), (0.4, 0.2, 24 / 35)),  # 2 * 0.6 * 0.8 / 1.4
        ((10, 2, 10), (1, 0.2, 0)),  # reached last, or never
        ((1, 10, 10), (0.1, 1, 0)),
        ((10, 10, 10), (1, 1, 0)),  # 0 / 0 in the harmonic mean
        ((30, 2, 8), (1, 0.25, 0)),  # longer than base's mean, so clamped
        ((3, 0, 12), (0.25, 0, 6 / 7)),
        ((3, 0, 0), (np.nan, np.nan, np.nan)),  # base does not reason
    ],
)
def test_rrp_matches_worked_examples(counts, expected):
    assert reach_redundancy(*counts) == pytest.approx(expected, nan_ok=True)


def test_intervals_cover_the_truth_about_95_times_in_100():
    def sample(random, size):
        """Two methods that find the same questions hard, and whose lengths are skewed."""
        hard = random.random(size)
        right, base_right = (100.0 * (hard + 0.2 * random.normal(size=size) < skill) for skill in (0.6, 0.45))
        length, base_length = (scale * (1 + hard) * random.lognormal(0, 0.6, size) for scale in (300, 500))
        until = np.ceil(length / 25 * random.random(size))
        return np.stack([right, length, base_right, base_length, np.where(right, length, np.nan)]), until

    def statistics(bootstrap, columns, until):
        means = bootstrap.means(columns)
        every = np.ones(len(until), bool)
        arrival = bootstrap.means_given(lambda base: reach_redundancy(until, 0, base)[:1], means[3] / 25, every)[0]
        return {
            "em": means[0],
            "len_correct": means[4],
            "aes": aes(*means[:4]),
            "gap": means[0] - means[2],
            "la": arrival,
        }

    random, bootstrap, trials = np.random.default_rng(1), Bootstrap(400), 600
    truth = statistics(Bootstrap(2_000_000, 0), *sample(random, 2_000_000))
    covered = dict.fromkeys(truth, 0)
    for _ in range(trials):
        for name, draws in statistics(bootstrap, *sample(random, 400)).items():
            low, high = interval(draws)
            covered[name] += (low <= truth[name][0] <= high) / trials
    assert covered == pytest.approx(dict.fromkeys(truth, 0.95), abs=0.025)


def test_pairing_tells_apart_methods_whose_own_intervals_overlap():
    worse = np.arange(400) % 2 * 1.0
    better, unrelated = worse.copy(), 1 - worse
    better[:24] = unrelated[:24] = 1
    draws = Bootstrap(400).means(np.stack([worse, better, unrelated, worse]))
    assert interval(draws[1])[0] < interval(draws[0])[1]
    assert [within_noise(draws[0], other) for other in draws[1:]] == [False, True, True]
