"""The text that is built from a run's saved tables: the advice, the abstract, the notes and the model card."""

import shutil

import pandas as pd
import pytest
from pipeline_fixtures import SHORT_TRAINING
from simulated_runs import UNEQUAL_GROUP_SIZES

from weedrepro.dataset.annotations import AnnotatedImage
from weedrepro.dataset.splits import SplitOptions, split_images
from weedrepro.detector.options import PlantSizes
from weedrepro.report.run_data import build_run_design
from weedrepro.report.text import ExportContents, compose_abstract, describe_methods, list_score_notes, write_card
from weedrepro.settings import load_settings
from weedrepro.stages.advice import how_to_decide
from weedrepro.stages.findings import against_parent, recommendation
from weedrepro.stages.results import Results
from weedrepro.stages.run import run_all_stages
from weedrepro.utils.io import write_csv
from weedrepro.workflow.record import create_empty_record, versions, write_record

CONSISTENT_GAINS = [2, 2.2, 1.9, 2.1, 2]


def save_run(directory, gains, *overrides, split_options=None, arm="fresh_paste", weed="dock"):
    """Save a run on 11 videos to `directory`, and return its results.

    Real images only score 40 on `weed` and 80 on soy. In each replication, `arm` adds the entry of `gains`.
    """
    groups = [f"v{video}" for video, count in enumerate(UNEQUAL_GROUP_SIZES) for _ in range(count)]
    images = [AnnotatedImage(str(index), None, (9, 9), ((0, 0, 1, 1),), (weed,)) for index in range(len(groups))]
    splits = split_images(images, groups, split_options or SplitOptions(folds=True), len(gains), 0)
    write_csv(splits, directory / "splits.csv")

    rows = [
        (replication, arm_name, class_name, baseline_score + gain, baseline_score + gain)
        for replication, arm_gain in enumerate(gains, 1)
        for arm_name, gain in (("real", 0), (arm, arm_gain))
        for class_name, baseline_score in ((weed, 40), ("soy", 80), ("all", 60))
    ]
    scores = pd.DataFrame(rows, columns=["replication", "arm", "class", "ap50", "ap50_95"])
    write_csv(scores, directory / "scores.csv")
    classes = scores.query("arm == 'real' and `class` != 'all'")[["replication", "class"]]
    write_csv(classes.assign(split="test", boxes=50), directory / "classes.csv")
    write_csv(pd.DataFrame([PlantSizes(0.1, 0.2, 4000, len(images))]), directory / "plant_sizes.csv")

    settings = load_settings("cpu", overrides=[f"arms=real,{arm}", *overrides])
    record = create_empty_record() | {
        "seconds": {"detection": 1200 * len(gains)},
        "hardware": {"cores": 2},
        "settings": settings.model_dump(mode="json"),
        "versions": versions(),
        "code": {},
    }
    write_record(directory, record)
    return Results.of(directory)


def render_card(results, count_rows):
    """Return the model card for the arm `real` of `results`, with the counting results `count_rows`."""
    counts = pd.DataFrame(count_rows, columns=["replication", "photo", "class", "true", "counted"])
    images = [AnnotatedImage("a.jpg", None, (9, 9), (), ())]
    export = ExportContents("real", False, False, pd.Series([0.25]), counts, None, images, images, 1)
    path = results.folder / "README.md"
    write_card(path, results, export)
    return path.read_text(encoding="utf-8")


def test_how_to_decide_estimates_replications_and_minutes_from_the_variance(tmp_path):
    advice = how_to_decide(save_run(tmp_path, [1.8, -0.4, 0.9, 0.2, 1.0]))
    replication_count = int(advice.partition("--replications ")[2].partition(".")[0])
    assert replication_count in (10, 15, 20)
    assert f"in about {10 * (replication_count - 5)} more minutes" in advice
    assert how_to_decide(save_run(tmp_path, [1.5, -0.7, 0.6, -0.1, 0.7])) == advice  # same variance, lower mean


def test_how_to_decide_asks_for_images_if_replications_cannot_suffice(tmp_path):
    advice = how_to_decide(save_run(tmp_path, [6, -4, 2, 0, 3]))
    assert "more images are needed" in advice
    assert "same 11 groups" in advice
    assert "--replications" not in advice


@pytest.mark.parametrize(
    ("gains", "overrides", "expected_phrases"),
    [
        (CONSISTENT_GAINS, [], ["use Fresh paste", "cross-validated", "gain is too large", "similar ones"]),
        ([0.2, -0.2, 0.3, -0.1, 0], [], ["There is no gain as large as 1.26"]),
        ([2, -2, 3, -1, 0], ["gain_that_matters=5"], ["There is no gain as large as 5"]),
        ([-55], [], ["use Real only", "on one test split"]),
    ],
)
def test_decided_run_has_a_recommendation_and_needs_no_extension(tmp_path, gains, overrides, expected_phrases):
    results = save_run(tmp_path, gains, *overrides)
    text = recommendation(results)
    for phrase in expected_phrases:
        assert phrase in text
    assert not how_to_decide(results)


def test_recommendation_states_the_limits_of_a_fixed_test_split(tmp_path):
    results = save_run(tmp_path, [2, 2.2, 1.9], split_options=SplitOptions(test_groups=("v9",)))
    assert "not for the choice of images" in recommendation(results)


def test_recommendation_explains_the_choice_of_a_cheaper_arm(tmp_path):
    results = save_run(tmp_path, [0.2, -0.2, 0.3, -0.1, 0])
    write_csv(pd.DataFrame({"arm": ["real", "fresh_paste"], "seconds": [60, 120]}), tmp_path / "costs.csv")
    text = recommendation(results)
    assert "use Real only" in text
    assert "Fresh paste scores about the same (60.0), but takes 2.0 minutes" in text


def test_weed_means_exclude_the_crop(tmp_path):
    results = save_run(tmp_path, [1, 3], "crops=SOY")
    assert results.weed_means().to_numpy().tolist() == [[60, 62], [40, 42]]
    assert "Over the weeds alone, without soy: Real only 40.0, Fresh paste 42.0." in results.summary()


def test_extension_spends_alpha_but_a_rerun_does_not(prepare_toy_run):
    def run_and_get_alpha(*overrides):
        run = prepare_toy_run("arms=real,copy_paste_1.0", SHORT_TRAINING, *overrides, out="run")
        run_all_stages(run)
        return build_run_design(Results.of(run.folder)).alpha

    alphas = [run_and_get_alpha(f"replications={count}") for count in (1, 2, 2, 3)]
    assert alphas == pytest.approx([0.04, 0.04, 0.04, 0.008])
    assert run_and_get_alpha("replications=3", "seed=1") == pytest.approx(0.04)


@pytest.mark.parametrize(
    ("gains", "headline", "expected_finding", "expected_label"),
    [
        (CONSISTENT_GAINS, "Generated weeds helped.", "by +2.0 points (95% interval +1.9 to +2.2)", "Generated"),
        ([-2, -2.2, -1.9], "Generated weeds made the detector worse.", "loss is too large", "Real only"),
        ([0.2, -0.2, 0.1, -0.3, 0], "Generated weeds gave no gain as large as 1.26 points.", "by +0.0", "Real only"),
        ([4, -2, 1], "This run cannot say whether generated weeds help.", "Chance alone could", "Generated"),
        ([3], "This run cannot test whether generated weeds help.", "+3.0 points compared with", "Generated"),
    ],
)
def test_abstract_and_methods_follow_the_scores(tmp_path, gains, headline, expected_finding, expected_label):
    results = save_run(tmp_path, gains, arm="synthetic_dinov2")
    experiment, findings, choice, limitations = compose_abstract(results)
    assert "365 images from the data set growingsoy, with 2 classes" in experiment.body
    assert ("1 detector for each" in experiment.body) == (len(gains) == 1)
    assert findings.headline == headline
    assert "the detector scored 60.0" in findings.body
    assert expected_finding in findings.body
    assert ("needs at least two replications" in findings.body) == (len(gains) == 1)
    assert choice.headline.startswith(f"For this data set, use {expected_label}")
    assert ("not proven" in choice.body) == ("cannot" in headline)
    assert "neither confirm nor refute" in limitations.body

    methods = describe_methods(results)
    assert ("5 cross-validation folds of 11 groups" in methods) == (len(gains) == 5)
    assert ("paired t-test" in methods) == (len(gains) > 1)
    assert "12 epochs of 576 tiles of 256 px, cropped from images at 352 px" in methods


def test_abstract_states_that_a_run_has_no_generated_arm(tmp_path):
    findings = compose_abstract(save_run(tmp_path, [2, 2.2, 1.9]))[1]
    assert "did not compare generated weeds" in findings.headline
    assert "Fresh paste, changed the score by +2.0" in findings.body


def save_run_with_rare_lead(directory, soy_box_count):
    """Save a run whose stored mean favors pasting only because of 8 test boxes of dock."""
    results = save_run(directory, [0])
    scores = results.scores.copy()
    scores.loc[scores.arm == "fresh_paste", ["ap50", "ap50_95"]] = [[70, 70], [78, 78], [74, 74]]
    write_csv(scores, directory / "scores.csv")
    write_csv(results.read("classes").assign(boxes=[8, soy_box_count]), directory / "classes.csv")
    return Results.of(directory)


@pytest.mark.parametrize(("soy_box_count", "expected_text"), [(50, "excludes dock"), (9, "Every class is too rare")])
def test_recommendation_ignores_a_lead_from_rare_classes(tmp_path, soy_box_count, expected_text):
    results = save_run_with_rare_lead(tmp_path, soy_box_count)
    assert results.recommended == "real"
    for text in (recommendation(results), compose_abstract(results)[2].body, results.summary()):
        assert expected_text in text
        assert "about the same" not in text
    table = results.table("ap50_95").markdown()
    assert "| Mean | 60.0 |" in table
    assert "74.0" in table


def test_table_marks_a_class_that_is_rare_in_one_split(tmp_path):
    results = save_run(tmp_path, [1, 1])
    write_csv(results.read("classes").assign(boxes=[8, 50, 50, 50]), tmp_path / "classes.csv")
    assert "| dock † |" in Results.of(tmp_path).table("ap50_95").markdown()


def test_card_reports_counting_error_of_weeds_and_crop_separately(tmp_path):
    results = save_run(tmp_path, [1], "crops=soy")
    card = render_card(results, [(1, "a.jpg", "dock", 100, 76), (1, "a.jpg", "soy", 400, 376)])
    assert "For this detector: **24%** in the class totals" in card
    assert "For the crop alone: 6%" in card
    assert "\n| dock | 76 / 100 |\n| soy (crop) | 376 / 400 |\n" in card
    assert "\nyolo predict model=detector.pt source=IMAGES imgsz=352 conf=0.25 " in card


def test_card_escapes_class_names(tmp_path):
    class_name = "<b>{{ 1 }}|*"
    card = render_card(save_run(tmp_path, [1], weed=class_name), [(1, "a.jpg", class_name, 100, 76)])
    assert r"| \<b\>{{ 1 }}\|\* | 76 / 100 |" in card
    assert "<b>" not in card


def test_against_parent_describes_changed_and_identical_arms(tmp_path):
    parent = save_run(tmp_path / "parent", [1, 1, 1])
    variant = save_run(tmp_path / "variant", [3, 3.2, 2.9], "detector.epochs=3")
    write_record(variant.folder, variant.record | {"parent": "parent"})
    write_csv(variant.read("classes").assign(split="train"), variant.folder / "classes.csv")
    introduction, changed_arm, identical_arms = against_parent(Results.of(variant.folder)).splitlines()
    assert introduction.startswith("This run is parent with detector.epochs=3. Paired")
    assert changed_arm.startswith("  Fresh paste: +2.0 points (95% interval")
    assert identical_arms == "  Exactly as before: Real only."
    assert not against_parent(parent)

    shutil.rmtree(parent.folder)
    assert "has no scores" in against_parent(Results.of(variant.folder))


@pytest.mark.parametrize("has_marker", [True, False])
def test_notes_name_the_matched_arm_only_if_the_run_recorded_it(tmp_path, has_marker):
    arms = "arms=real,matched_paste,synthetic_dinov2,synthetic_resnet18"
    results = save_run(tmp_path, [1], arms, arm="matched_paste")
    marker = {"kind": "matched_sites", "replication": 1, "arm": "synthetic_dinov2", "result": "paste_sites-0"}
    write_record(tmp_path, results.record | {"stages": {"detection": {"results": [marker] if has_marker else []}}})
    expected = f"uses the sites that {results.labels['synthetic_dinov2']} kept"
    assert (expected in " ".join(list_score_notes(Results.of(tmp_path)))) == has_marker
