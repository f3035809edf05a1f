import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import kendalltau

import bench
from bench.publishing.chapters import chapters_of
from bench.publishing.findings import claims, findings_of
from bench.publishing.front import front_of, seed_agreement
from bench.registry import METHODS, PROTOCOLS
from bench.results.record import Rounding
from made_up import TILES, record, saved, scoring

PAIRS = np.arange(TILES) // 2
TUNING = {"config": {"suite": {"epochs": 8, "repeats": 2, "tuning": True}, "protocol": {}}}


def row(method, score, start=0, targets="ab", groups=PAIRS, **changes):
    """Three seeds that differ a little."""
    records = []
    for seed in range(3):
        said = scoring(score + 0.002 * seed, start)
        said = said if groups is None else replace(said, group=groups[said.tile])
        records += [record(method, said, target=target, seed=seed, **changes) for target in targets]
    return records


def front(*rows):
    return front_of(chapters_of([one for records in rows for one in records]))


def numbers(text):
    return [float(number) for number in re.findall(r"-?\d+\.\d+", text)]


def test_the_sentences_give_the_verdicts_of_compare():
    rows = [row("top", 0.8), row("near", 0.79, 600), row("far", 0.7), row("floor", 0.6)]
    rows += [row("labels", 0.9, supervised=True), row("big", 0.95, source=None, outside_data="web")]
    who, how_much, how_sure = front(*rows).sentences
    assert (who.split()[:4], numbers(who)) == (["top", "leads", "the", "3"], [80.2])
    records, expected = [one for records in rows for one in records], []
    for a, b in [("top", "near"), ("top", "floor"), ("big", "top")]:
        mean = bench.compare(a, b, records)[-1]
        expected += [100 * mean.difference, 100 * mean.low, 100 * mean.high]
    assert numbers(how_much) == pytest.approx(expected, abs=0.051)
    assert "15.0 below the finished encoder big" in how_much
    assert how_sure == "It is measurably above far and floor, and cannot be told from near."
    assert "too few slides" in front(row("x", 0.8, groups=None), row("floor", 0.6, groups=None)).sentences[2]


def test_a_leader_below_its_floor_and_a_single_seed_are_owned_up_to():
    _, how_much, how_sure = front([record("x", 0.6), record("floor", 0.8)]).sentences
    assert how_much.startswith("It is 20.0 points below the best floor")
    assert how_sure.startswith("It is measurably below floor¹, but too few slides")
    assert "It has one seed" in how_sure


def test_a_rival_with_one_seed_casts_no_doubt_on_the_verdicts_of_the_others():
    page = front(row("top", 0.8), row("far", 0.7), row("lone", 0.65)[:2], row("floor", 0.6))
    assert page.sentences[2].startswith("It is measurably above far, lone¹ and floor. Rows marked ¹")
    [axes] = page.pictures[0].figure().axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["top", "far", "lone¹", "floor"]


def test_a_floor_with_one_seed_marks_every_interval_that_rests_on_it():
    page = front(row("top", 0.8), row("far", 0.7), row("floor", 0.6)[:2])
    [axes] = page.pictures[0].figure().axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["top¹", "far¹", "floor"]
    assert ["¹" in interval for interval in re.findall(r"\(.*?\)¹?", page.sentences[1])] == [False, True]


def test_the_front_page_is_of_the_current_board_with_the_most_pretrained_methods():
    old = [record(name, 0.9) for name in "abc"]
    frozen = [record(name, 0.9, source=None, suite="f", outside_data="web") for name in "defg"]
    current = [record("x", 0.7, protocol_version=2), record("y", 0.6, protocol_version=2)]
    assert front(old, frozen, current).chapter.name == "s_p_v2"
    assert "leads the 4 encoders" in front(frozen).sentences[0]
    assert front([record("floor", 0.6)]).sentences == []


def test_the_agreement_of_seeds_is_kendall_s_tau_without_rows_that_no_seed_changes():
    scores = np.random.default_rng(0).permutation(np.linspace(0.5, 0.78, 15)).reshape(5, 3).tolist()
    rows = [[record(f"m{n}", one, seed=seed) for seed, one in enumerate(own)] for n, own in enumerate(scores)]
    fixed = [record("floor", 0.1, seed=seed) for seed in range(3)]
    by_seed = np.transpose(scores)
    expected = np.mean([kendalltau(by_seed[a], by_seed[b]).statistic for a, b in [(0, 1), (0, 2), (1, 2)]])
    page = front(*rows, fixed)
    assert seed_agreement(page.ranking.rows) == pytest.approx(expected)
    assert f"{expected:.2f}" in page.agreement
    assert front([own[0] for own in rows]).agreement == ""


def verdicts(*rows):
    found = findings_of(chapters_of([one for records in rows for one in records]))
    return [(one.verdict, *numbers(one.number)[:1]) for one in found]


def transfer(method, score, start=0, **changes):
    return row(method, score, start, protocol="transfer", **changes)


def test_the_claims_name_what_exists():
    for claim in claims():
        assert claim.protocol in PROTOCOLS.names
        assert {side["method"] for side in (claim.ours, *claim.theirs)} <= set(METHODS.names)


def test_a_claim_needs_every_rival_to_hold_and_one_to_fail():
    ours = transfer("gcmae", 0.8)
    rivals = [transfer("mae", 0.7), transfer("simclr", 0.6), transfer("vit-supervised", 0.9)]
    found = verdicts(ours, *rivals, transfer("resnet-supervised", 0.5))
    assert found[:4] == [("Holds", 10.0), ("Leans for", 20.0), ("Fails", -10.0), ("Not run",)]
    assert verdicts(ours, transfer("mae", 0.79, 600))[0] == ("Undecided", 1.0)
    assert verdicts(ours[:2], rivals[0][:2])[0] == ("Leans for", 10.0)
    assert verdicts(ours, transfer("mae", 0.7, outside_data="web")) == []


def test_a_claim_shows_its_least_lead_and_names_a_rival_that_keeps_it_from_holding():
    ours, far = transfer("gcmae", 0.8), transfer("vit-supervised", 0.6)
    near, farther = (transfer("resnet-supervised", score)[:2] for score in (0.75, 0.5))
    assert verdicts(ours, far, near)[2] == ("Leans for", 5.2)
    finding = findings_of(chapters_of([*ours, *far, *farther]))[2]
    assert (finding.verdict, numbers(finding.number)[0]) == ("Leans for", 20.0)
    assert "resnet-supervised" in finding.measure


def test_a_narrow_loss_to_one_of_many_rivals_may_be_chance():
    ours, simclr = transfer("gcmae", 0.7), transfer("simclr", 0.733, 600)
    assert 0.05 / 5 < bench.compare("gcmae", "simclr", [*ours, *simclr])[-1].p < 0.05
    others = [transfer(name, 0.6) for name in ("moco-v1", "moco-v2", "transpath", "cs-co")]
    assert verdicts(ours, simclr)[1] == ("Fails", -3.3)
    assert verdicts(ours, simclr, *others)[1] == ("Leans against", -3.3)
    assert verdicts(ours, transfer("simclr", 0.8, 600), *others)[1] == ("Fails", -10.0)


def test_a_target_on_which_a_verdict_turns_is_named():
    def measure(score):
        mae = [*transfer("mae", 0.65, targets="ab"), *transfer("mae", score, targets="c")]
        return findings_of(chapters_of([*transfer("gcmae", 0.7, targets="abc"), *mae]))[0].measure

    assert 'Without c it would be "Holds", at +5.0' in measure(0.8)
    assert "Without" not in measure(0.6)


def test_a_verdict_without_a_target_is_judged_against_every_rival():
    def measure(moco):
        simclr = [*transfer("simclr", 0.6, targets="ab"), *transfer("simclr", 0.98, targets="c")]
        board = [*transfer("gcmae", 0.65, targets="abc"), *simclr, *transfer("moco-v1", moco, targets="abc")]
        return findings_of(chapters_of(board))[1].measure

    assert "Without" not in measure(0.7)  # the loss to moco-v1 stands either way
    assert 'Without c it would be "Leans for", at +2.0' in measure(0.63)
    assert measure(0.63).endswith("against moco-v1")


def test_a_seed_that_one_ratio_lacks_is_left_out_of_both():
    def at(ratio, scores):
        sweep = {"protocol": "mask-ratio", "sweep": bench.Sweep(across="mask_ratio")}
        setting = {"evaluation": "probe", "mask_ratio": ratio}
        return [record("gcmae", one, seed=seed, setting=setting, **sweep) for seed, one in enumerate(scores)]

    assert verdicts(at(0.5, [0.62, 0.64]), at(0.1, [0.6, 0.62, 0.8]))[4][1] == 2.0


def test_the_longest_pretraining_decides():
    longer = {"config": {"suite": {"epochs": 80, "repeats": 2}, "protocol": {}}}
    short = transfer("gcmae", 0.8), transfer("mae", 0.7), transfer("simclr", 0.7)
    long = (transfer(name, score, provenance=longer) for name, score in [("gcmae", 0.6), ("mae", 0.9)])
    assert verdicts(*short, *long)[:2] == [("Fails", -30.0), ("Leans for", 10.0)]


def test_a_claim_of_robustness_compares_losses():
    sweep = {"protocol": "noise", "sweep": bench.Sweep(across="severity", within="kind", baseline=0)}
    levels = [(None, 0), ("x", 2), ("y", 2), ("x", 3), ("y", 3)]
    curves = {"gcmae": [0.7, 0.68, 0.62, 0.1, 0.1], "mae": [0.9, 0.8, 0.7, 0.7, 0.7]}
    for method, curve in curves.items():
        for (kind, severity), score in zip(levels, curve, strict=True):
            setting = {"evaluation": "probe", "kind": kind, "severity": severity}
            saved(row(method, score, targets="a", setting=setting, **sweep))
    bench.add_to_leaderboard("results")
    published = bench.read_results("leaderboard/records")
    assert [one for one in verdicts(published) if one != ("Not run",)] == [("Holds", 10.0)]
    assert "(boards/s_noise_v1.md)" in Path("leaderboard/findings.md").read_text("utf-8")


@pytest.mark.parametrize(("passed", "verdict"), [(True, "Holds"), (False, "Fails")])
def test_the_precision_check_decides_its_claim(passed, verdict):
    def checked(name, change, passed):
        facts = {"device": "x", "tiles": 1, "sampled": False, "file_bytes": 1, "agreement": 1, "cosine": 1}
        facts |= {"non_finite": 0, "tiles_per_second": 1, "peak_bytes": None}
        rounding, setting = Rounding(score_change=change, passed=passed, **facts), {"precision": name}
        return record(
            "gcmae", 0.8, protocol="fp16", rounding=rounding, setting={"evaluation": "probe"} | setting
        )

    records = [checked("fp16-stored", -0.003, passed), checked("fp16-computed", 0.2, False)]
    assert verdicts(records)[-1] == (verdict, 0.3)


def test_tuning_scores_answer_nothing_and_are_not_published():
    tested = transfer("gcmae", 0.7), transfer("mae", 0.8)
    tuned = [transfer(n, s, provenance=TUNING) for n, s in [("gcmae", 0.9), ("mae", 0.6), ("simclr", 0.6)]]
    assert front(*tested, *tuned).sentences[0].startswith("mae leads the 2")
    assert verdicts(*tested, *tuned)[0] == ("Fails", -10.0)
    saved(tuned[0])
    with pytest.raises(bench.BenchError, match="no record that can be published"):
        bench.add_to_leaderboard("results")


def test_a_row_without_every_target_is_named_and_variants_are_no_methods():
    page = front(row("x", 0.7), row("x", 0.6, variant={"k": 1}), row("mine", 0.9, targets="a"))
    assert "2 variants of 1 self-supervised method with every target" in page.sentences[0]
    assert page.about.endswith("Not ranked, for lack of a target: mine.")


def test_a_row_from_another_source_lacks_no_target():
    page = front(row("x", 0.7), row("y", 0.6), row("mine", 0.9, source="other"))
    assert page.sentences == front(row("x", 0.7), row("y", 0.6)).sentences
    assert "Not ranked" not in page.about


def test_weak_evidence_neither_overturns_nor_settles_a_claim():
    ours, mae = transfer("gcmae", 0.7), transfer("mae", 0.8)
    one_seed = [transfer(name, score, source="c")[:2] for name, score in [("gcmae", 0.9), ("mae", 0.5)]]
    variant = transfer("gcmae", 0.9, targets="abc", variant={"mask_ratio": 0.9})
    assert verdicts(ours, mae, *one_seed, variant)[0] == ("Fails", -10.0)
    supervised = transfer("vit-supervised", 0.6), transfer("resnet-supervised", 0.5)[:2]
    found = verdicts(ours, transfer("mae", 0.5, collapsed=True), *supervised)
    assert [found[0], found[2]] == [("Leans for", 20.0), ("Leans for", 10.0)]


def test_a_source_that_does_not_decide_a_claim_is_still_told():
    firm = [*transfer("gcmae", 0.8), *transfer("mae", 0.7), *transfer("simclr", 0.6)]
    one_seed = [*transfer("gcmae", 0.6, source="c")[:2], *transfer("mae", 0.75, source="c")[:2]]
    above_mae, above_contrastive = findings_of(chapters_of([*firm, *one_seed]))[:2]
    before, _, after = above_mae.measure.partition('. Pretrained on c, it would be "Leans against", at ')
    assert (above_mae.verdict, before) == ("Holds", findings_of(chapters_of(firm))[0].measure)
    assert (numbers(after)[0], after[-1]) == (-15.0, "¹")
    assert "Pretrained on c" not in above_contrastive.measure


def test_another_source_s_verdict_says_what_else_differs_there():
    firm = [*transfer("gcmae", 0.8), *transfer("simclr", 0.6)]
    ours = transfer("gcmae", 0.9, source="c", variant={"mask_ratio": 0.9})[0]
    measure = findings_of(chapters_of([*firm, ours, transfer("simclr", 0.6, source="c")[0]]))[1].measure
    assert measure.endswith("¹ for gcmae (mask_ratio=0.9), on a, where 4 of its 5 rivals did not run")


def test_seeds_on_some_targets_do_not_shrink_a_claim_to_those():
    ours = [*transfer("gcmae", 0.7, targets="a"), transfer("gcmae", 0.95, targets="b")[0]]
    assert verdicts(ours, transfer("mae", 0.75))[0] == ("Leans for", 7.4)


@pytest.mark.parametrize(("epoch", "verdict"), [(1, "Holds"), (0, "Leans for")])
def test_a_claim_about_fine_tuning_is_not_settled_by_probes(epoch, verdict):
    tuned = {"setting": {"evaluation": "finetune"}, "chosen": {"epoch": [epoch]}}
    [chapter] = chapters_of([*transfer("gcmae", 0.8, **tuned), *transfer("mae", 0.7, **tuned)])
    finding = findings_of([chapter])[3]
    assert finding.verdict == verdict
    for text in (finding.measure, " ".join(chapter.page.notes)):
        assert ("12 of the 12" in text) == (not epoch)


def test_of_two_designs_of_a_target_the_reweighted_one_decides_alone():
    rows = [transfer(name, 0.7, targets="a") for name in ("gcmae", "mae")]
    for design, scores in {"held out": (0.9, 0.6), "held out, reweighted": (0.5, 0.6)}.items():
        for name, score in zip(("gcmae", "mae"), scores, strict=True):
            rows.append(transfer(name, score, targets="b", design=design))
    assert verdicts(*rows)[0] == ("Fails", -5.0)
    assert front(*rows).sentences[0].startswith("mae leads")


def masked(scores, **changes):
    sweep = {"protocol": "mask-ratio", "sweep": bench.Sweep(across="mask_ratio")}
    return [
        one
        for ratio, score in scores.items()
        for one in row(
            "gcmae", score, setting={"evaluation": "probe", "mask_ratio": ratio}, **sweep | changes
        )
    ]


FIVE_RATIOS = {0.1: 0.6, 0.3: 0.7, 0.5: 0.8, 0.8: 0.7, 0.9: 0.6}


def test_the_best_mask_ratio_has_to_beat_every_ratio_that_was_run():
    assert verdicts(masked(FIVE_RATIOS))[4] == ("Holds", 10.0)
    saved(masked(FIVE_RATIOS | {0.6: 0.9}))
    bench.add_to_leaderboard("results")
    assert verdicts(bench.read_results("leaderboard"))[4] == ("Fails", -10.0)


def test_a_ratio_that_collapsed_casts_no_doubt_on_the_others():
    records = [*masked({0.5: 0.7, 0.8: 0.9}), *masked({0.9: 0.5}, collapsed=True)]
    finding = findings_of(chapters_of(records))[4]
    assert (finding.verdict, "COLLAPSED" in finding.measure) == ("Fails", False)


def test_a_part_of_a_sweep_does_not_overrule_the_whole():
    part = {"config": {"suite": {"epochs": 8, "repeats": 2}, "protocol": {"ratios": [0.5, 0.8]}}}
    larger = masked({0.5: 0.8, 0.8: 0.7}, provenance=part, targets="abcdef")
    assert verdicts(masked(FIVE_RATIOS | {0.3: 0.9}), larger)[4] == ("Fails", -10.0)


def test_two_ratios_are_compared_within_one_version_of_the_code():
    assert verdicts(masked({0.5: 0.8}), masked({0.8: 0.7}, provenance={"code": "other"})) == []


def test_a_claim_does_not_shrink_to_the_cells_that_have_their_predictions():
    records = [*masked({0.5: 0.8, 0.8: 0.7}, targets="a"), *masked({0.5: 0.6, 0.8: 0.9}, targets="b")]
    assert verdicts(records)[4] == ("Fails", -10.0)
    assert verdicts(records[:-1], [records[-1].with_predictions(None)]) == []
    saved(records)[-1].with_suffix(".npz").unlink()
    with pytest.raises(bench.BenchError, match="lacks its predictions"):
        bench.add_to_leaderboard("results")


def test_floors_are_called_by_what_tells_them_apart_and_the_beaten_ones_together():
    variants = {
        0.79: {"bins": 6, "stain": "macenko"},
        0.6: {"bins": 6},
        0.5: {"bins": 6, "stain": "reinhard"},
    }
    floors = [row("floor", score, 600, variant=variant) for score, variant in variants.items()]
    page = front(row("top", 0.8), *floors)
    assert sorted(page.names.values()) == ["floor", "floor (stain=macenko)", "floor (stain=reinhard)", "top"]
    assert page.sentences[2] == (
        "It is measurably above every floor but the best, and cannot be told from floor (stain=macenko)."
    )


def test_the_plot_goes_by_score_where_a_method_has_two_rows():
    page = front(row("floor", 0.8, variant={"stain": "macenko"}), row("x", 0.7), row("floor", 0.6))
    [axes] = page.pictures[0].figure().axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["floor (stain=macenko)", "x", "floor"]


@pytest.mark.parametrize("codes", ["ab", "ba"])
def test_of_two_versions_of_a_method_the_worse_decides_and_the_verdict_only_leans(codes):
    records = row("mae", 0.7, protocol="transfer")
    for code, score in zip(codes, (0.6, 0.8), strict=True):
        records += row("gcmae", score, protocol="transfer", provenance={"code": code})
    found = [one for one in findings_of(chapters_of(records)) if one.chapter]
    assert {(one.verdict, numbers(one.number)[0]) for one in found} == {("Leans against", -10.0)}
    assert all("Other rows" in one.measure for one in found)


def test_compare_takes_the_front_page_s_short_names():
    records = row("x", 0.8) + row("floor", 0.6, variant={"bins": 6})
    records += row("floor", 0.7, variant={"bins": 6, "stain": "macenko"})
    for name, gap in [("floor", 0.2), ("floor (stain=macenko)", 0.1)]:
        assert bench.compare("x", name, records)[-1].difference == pytest.approx(gap)
