"""What sites send for intervals, subgroups and the cohort, and what they keep."""

from itertools import combinations
from pathlib import Path

import hospitals
import numpy as np
import pandas as pd
import pytest
from hospitals import NAMES
from hypothesis import given
from hypothesis import strategies as st
from kit import play, raises
from sites import Guarded, Private

from fedpeel.data.subgroups import Subgroup
from fedpeel.deployment.site import counts, differences
from fedpeel.tasks import binary, intervals, scores, scoring
from fedpeel.trained import SavedRun
from fedpeel.trained.card import card_of

pytestmark = pytest.mark.usefixtures("app")
TABLE = {"data.size": None, "rounds": 1, "analysis.every": 0}
BY_SEX = TABLE | {"evaluate.by": "sex"}
NEW = {scores.BRIER, binary.DECISIONS, scoring.EFFECT, intervals.MOMENTS, intervals.STEPS}


def table(seed):
    rows = hospitals.table(seed=seed).rename(columns={"ill": "label"})
    return rows.assign(split=["train"] * 137 + ["test"] * 63)


def bare_sums(sites):
    """Yield the site, the subgroup's name and the statistics of each sum that left unmasked."""
    for down, up in sites.exchanges:
        for key, domains in (pair for own in up.statistics.values() for pair in own.items()):
            subgroup = Subgroup.of(key)[1]
            for sent in domains.values():
                yield down.header.client, subgroup and subgroup.name, scores.unpacked(sent)


def levels(sites):
    told = (getattr(up.header, "registration", None) for _, up in sites.exchanges)
    return {
        (site.info.name, name): own.levels
        for site in filter(None, told)
        for name, own in (site.summary | site.info.columns).items()
        if own.levels
    }


@pytest.mark.parametrize("masks", [False, True])
def test_open_sites_give_what_a_simulation_gives_and_under_masks_only_the_pooled_sums(masks):
    settings = BY_SEX | {"keep": "best", "data.validation": 0.3, "rounds": 3, "lr": 0.3}
    sites = Guarded(hospitals.files(table))
    run = sites.run_on("run", **settings, **{"secure-aggregation": masks, "evaluate.every": 1})
    pd.concat(table(seed).assign(site=name) for seed, name in enumerate(NAMES)).to_csv(
        "all.csv", index=False
    )
    simulated = play("simulated", data="all.csv", model="mlp", **settings)
    assert run.summary["model_round"] == simulated.summary["model_round"] < 3
    wanted = simulated.estimates().query(
        "client == '' and domain == ''" if masks else "samples > 0"
    )
    pd.testing.assert_frame_equal(run.estimates(), wanted.reset_index(drop=True), atol=0.01)
    assert set(wanted.subgroup) == {"", "sex = f", "sex = m"}
    assert (bool(list(bare_sums(sites))), bool(levels(sites))) == (not masks, not masks)
    wanted = simulated.cohort.query("variable == '' or level == ''" if masks else "samples > 0")
    pd.testing.assert_frame_equal(run.cohort, wanted.reset_index(drop=True))


@pytest.mark.parametrize("task", ["supervised", "regression"])
def test_no_subgroup_is_small_or_leaves_a_small_rest_and_every_count_is_rounded(task):
    def uneven(seed):
        """North tests three women, and at west one of them alone is not in the first ward."""
        rows = table(seed)
        if seed == 1:
            rows.loc[137:, "sex"] = ["f"] * 3 + ["m"] * 60
        rows["ward"] = np.where(rows.sex == "f", "first", "second")
        if seed == 2:
            rows.loc[rows.query("sex == 'f'").index[-1], "ward"] = "second"
        rows.loc[:2, "ward"] = hospitals.RARE_WARD
        return rows.assign(label=rows.age + rows.pulse) if task == "regression" else rows

    sites = Private(hospitals.files(uneven))
    run = sites.run_on("run", task=task, **TABLE, **{"evaluate.by": ["sex", "ward"]})
    sent = {name: set() for name in NAMES}
    for site, subgroup, total in bare_sums(sites):
        whole = [each.to_dense() for each in total.values() if not each.is_floating_point()]
        assert not any((each % 5).any() for each in whole)
        assert total["samples"] or not any(each.to_dense().any() for each in total.values())
        if task == "supervised":  # no sum of probabilities says more than the rounded histogram
            assert total[scores.BRIER] == scores.binned_errors(total["histogram"])
        if subgroup and total["samples"]:
            sent[site].add(subgroup)
    sexes, wards = {"sex = f", "sex = m"}, {"ward = first", "ward = second"}
    assert sent == {"east": sexes | wards, "north": set(), "west": sexes}
    assert run.estimates().query("subgroup == 'sex = f'").low.notna().any()
    assert {count % 5 for own in levels(sites).values() for count in own.values()} == {0}
    assert set(levels(sites)["north", "ward"]) == {"first", "second"}
    assert hospitals.RARE_WARD not in Path("run/cohort.csv").read_text()


@given(st.lists(st.lists(st.booleans(), min_size=9, max_size=9), max_size=4), st.integers(1, 2))
def test_no_combination_of_the_sums_that_leave_is_about_a_few_patients(wanted, rows_each):
    wanted, patients = list(map(np.array, wanted)), np.arange(9) // rows_each
    allowed = differences.harmless([np.ones(9, bool)], wanted, patients, 3)
    sums = np.array([np.ones(9), *(own for own, may in zip(wanted, allowed, strict=True) if may)])
    for few in combinations(set(patients), 2):
        others = sums[:, ~np.isin(patients, few)]
        assert np.linalg.matrix_rank(others) == np.linalg.matrix_rank(sums)


def test_the_powers_of_a_few_targets_stay_and_the_design_effect_is_coarse():
    sites = Private(
        hospitals.files(
            lambda seed: table(seed)[: 156 + 44 * seed].assign(
                label=lambda rows: rows.age + rows.pulse
            )
        )
    )
    sites.run_on("run", task="regression", **TABLE)
    found = {
        site: total[intervals.MOMENTS].any()
        for site, _, total in bare_sums(sites)
        if intervals.MOMENTS in total
    }
    assert found == {"east": False, "north": True, "west": True}
    assert list(map(counts._coarse_effect, (1, 1.02, 1.1, 2.3, 9, 37))) == [1, 1, 1.5, 3, 10, 40]


def test_an_external_test_has_intervals_and_subgroups_and_a_site_can_make_a_card():
    run = Private(hospitals.files(table), west={"trains": False}).run_on("run", **BY_SEX)
    found = run.estimates("global", "unseen").query("metric == 'auroc' and domain == ''")
    assert found.set_index("subgroup").low.dropna().index.unique().tolist() == [
        "",
        "sex = f",
        "sex = m",
    ]
    assert "### External test by subgroup" in card_of(SavedRun("run"), None, Path("m.onnx"))
    (own,) = Path("north/state/runs").iterdir()
    assert "keeps no scores" in card_of(SavedRun(own), None, Path("m.onnx"))


def test_a_method_that_ends_by_itself_gets_intervals_under_masks():
    settings = BY_SEX | {"strategy": "newton", "model": "linear", "rounds": 30}
    sites = Private(hospitals.files(table))
    run = sites.run_on("run", **settings, **{"secure-aggregation": True})
    assert run.summary["rounds"] < 30
    assert None not in (run.interval("auroc"), run.interval("auroc", subgroup="sex = f"))
    assert "### Odds ratios" in card_of(SavedRun("run"), None, Path("m.onnx"))


def test_a_site_that_keeps_its_scores_keeps_its_subgroups_and_its_levels():
    sites = Private(hospitals.files(table), north={"outputs": ["weights"]})
    sites.run_on("run", **BY_SEX)
    assert {site for site, *_ in (*bare_sums(sites), *levels(sites))} == {"east", "west"}


@pytest.mark.parametrize("level", ["sample", "client"])
def test_under_dp_nothing_new_leaves(level):
    Path("study.toml").write_text(hospitals.SCHEMA)
    sites = Private(hospitals.files())
    private = TABLE | {"data.schema": "study.toml", "dp.epsilon": 8, "dp.level": level}
    with raises("settings.conflict", "evaluate.by"):
        sites.run_on("run", **private | BY_SEX)
    run = sites.run_on("run", **private)
    names = {name for *_, total in bare_sums(sites) for name in total}
    assert (bool(names), names & NEW, levels(sites), run.interval("accuracy")) == (
        True,
        set(),
        {},
        None,
    )
    assert "differential privacy" in card_of(SavedRun("run"), None, Path("m.onnx"))


@pytest.mark.parametrize("how", ["drop", "schema"])
def test_a_column_that_a_site_does_not_offer_has_no_subgroups(how):
    Path("study.toml").write_text(hospitals.SCHEMA)
    sites = Private(
        hospitals.files(lambda seed: hospitals.table(seed=seed).assign(hiv=["no", "yes"] * 100))
    )
    settings = TABLE | ({"data.label": "ill"} if how == "drop" else {"data.schema": "study.toml"})
    for name in NAMES if how == "drop" else ():
        sites.set_data(name, drop=["hiv"])
    with raises("data.no-such-column", "hiv"):
        sites.run_on("run", **settings, **{"evaluate.by": "hiv"})
    sites.run_on("run", **settings, **{"evaluate.by": "sex"})

    def for_hiv(header):
        """Return the changes that ask for the column without the server's own check."""
        asked = header.setup.experiment.replace('"by": ["sex"]', '"by": ["hiv"]')
        return {"setup": header.setup.model_copy(update={"experiment": asked})}

    reply = sites.repeat("evaluate.export", for_hiv)
    assert (reply.header.failure is not None, reply.statistics) == (True, {})
