import numpy as np
import pytest
from scipy import stats

from tests.support.data import photo
from volcano_ray.core.sample import Outcome
from volcano_ray.eval.scoring.answers import ablations
from volcano_ray.eval.scoring.evaluation import paired
from volcano_ray.eval.scoring.statistics import Unit, intervals, ratio


def accuracy(totals):
    return {"accuracy": ratio(totals["right"], totals["asked"])}


def units(rights, per_image=1):
    return [
        Unit(f"{image}-{n}", str(image), "?", (), bool(right), {"asked": 1, "right": float(right)})
        for image, right in enumerate(rights)
        for n in range(per_image)
    ]


SHARES = ("accuracy",)
RIGHTS = np.random.default_rng(0).random(300) < 0.7


@pytest.mark.parametrize("shares", [SHARES, ()])
def test_with_many_images_the_interval_is_scipy_s_bootstrap(shares):
    expected = stats.bootstrap((RIGHTS,), np.mean, method="percentile", rng=0).confidence_interval
    assert intervals(accuracy, units(RIGHTS), shares)["accuracy"] == pytest.approx(
        expected, abs=0.008
    )


def test_more_questions_that_err_together_do_not_narrow_it():
    assert intervals(accuracy, units(RIGHTS, per_image=18)[::-1], SHARES) == intervals(
        accuracy, units(RIGHTS), SHARES
    )


def interval(some, shares=SHARES):
    return intervals(accuracy, some, shares)["accuracy"]


def of_change(before, after, shares=SHARES):
    return paired(accuracy, units(before), units(after), shares)["metrics"]["accuracy"]["interval"]


@pytest.mark.parametrize("shares", [SHARES, ()])
@pytest.mark.parametrize("rights", [[1], [1, 1], [0, 1], [0, 1, 1] * 3])
def test_too_few_photos_give_no_interval(rights, shares):
    assert interval(units(rights, per_image=18), shares) is None
    assert of_change([0] * len(rights), rights, shares) is None


def test_photos_that_a_metric_does_not_rest_on_are_not_counted():
    idle = [unit._replace(counts={}) for unit in units([0] * 50)[2:]]
    assert interval(units([0, 1]) + idle) is None


@pytest.mark.parametrize("right", [0, 1])
@pytest.mark.parametrize("photos", [10, 200])
def test_all_right_or_all_wrong_is_wilson_s_interval_over_photos(right, photos):
    expected = stats.binomtest(right * photos, photos).proportion_ci(method="wilson")
    assert interval(units([right] * photos, per_image=6)) == pytest.approx(expected, abs=1e-6)
    assert interval(units([right] * photos), shares=()) is None
    low, high = of_change([0] * photos, [right] * photos)
    assert -1 <= low <= right - 2.5 / photos
    assert right <= high <= 1


@pytest.mark.parametrize("photos", [10, 25])
def test_the_intervals_cover_the_truth_with_few_photos(photos):
    outcomes = [[1] * right + [0] * (photos - right) for right in range(photos + 1)]
    of_shares = [interval(units(each)) for each in outcomes]
    of_gains = [of_change([0] * photos, each) for each in outcomes]
    truths = np.linspace(0.01, 0.99, 99)[:, None]
    chances = stats.binom.pmf(range(photos + 1), photos, truths)
    for found in (of_shares, of_gains):
        low, high = np.transpose(found)
        covered = (chances * ((low <= truths) & (truths <= high))).sum(1)
        assert covered.mean() > 0.95
        assert covered.min() > 0.9  # whole counts make it dip at some truths


@pytest.mark.parametrize("per_image", [1, 6])
@pytest.mark.parametrize(("fixed", "broken"), [(12, 4), (5, 7), (0, 0)])
def test_the_p_value_is_the_exact_sign_test_s(per_image, fixed, broken):
    before = [0] * fixed + [1] * broken + [1] * 60
    after = [1] * fixed + [0] * broken + [1] * 60
    found = paired(accuracy, units(before, per_image), units(after, per_image)[::-1], SHARES)
    change = found["metrics"]["accuracy"]
    assert (found["fixed"], found["broken"]) == (fixed * per_image, broken * per_image)
    assert change["difference"] == pytest.approx((fixed - broken) / len(before))
    assert change["p_value"] == pytest.approx(
        stats.binomtest(fixed, fixed + broken).pvalue if fixed else 1, abs=0.03
    )
    expected = np.subtract(after, before)
    padded = [*expected, 1, -1]  # Bonett and Price
    margin = stats.t.ppf(0.975, len(expected) - 1) * stats.sem(padded)
    assert change["interval"] == pytest.approx(
        [expected.mean() - margin, expected.mean() + margin], abs=0.015
    )


def test_only_the_same_question_is_paired():
    other = [
        unit._replace(question="!") if unit.id == "0-0" else unit for unit in units([1, 1, 0, 1])
    ]
    assert paired(accuracy, units([0, 0, 0]), other)["compared"] == 2


def test_ablations_are_the_runs_that_they_stand_for(toy):
    def answers(**settings):
        return [
            toy.ask(photo(n), "Why?", mode="volcano", max_new_tokens=3, **settings).text
            for n in range(4)
        ]

    traces = [toy.ask(photo(n), "Why?", mode="volcano", max_new_tokens=3).trace for n in range(4)]
    derived = ablations({n: Outcome("", None, trace) for n, trace in enumerate(traces)})
    assert list(derived["initial only"].values()) == answers(max_rounds=0)
    assert list(derived["no decision"].values()) == answers(decide="none") != answers(max_rounds=0)
    rounds = [
        {"feedback": "", "revision": f"v{n}", "decision": d, "votes": []}
        for n, d in ((1, "accepted"), (2, "accepted"), (3, "kept"))
    ]
    derived = ablations(
        {0: Outcome("v2", None, {"initial": "v0", "rounds": rounds, "stop": "kept"})}
    )
    assert [each[0] for each in derived.values()] == ["v0", "v1", "v1", "v2", "v2"]
