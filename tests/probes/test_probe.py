import csv
import json
import re
from dataclasses import replace
from pathlib import Path

import families
import numpy as np
import pytest

from sfodkit import Adapter, SfodkitError, evaluate, open_dataset, probe
from sfodkit.probes.causal import OUTCOME, find_edges
from sfodkit.probes.run import ProbeRun


@pytest.fixture(autouse=True)
def small_reports(monkeypatch):
    """No test here depends on the precision of a bootstrap interval or on a second gallery image."""
    monkeypatch.setattr("sfodkit.probes.statistics.RESAMPLE_COUNT", 20)
    monkeypatch.setattr("sfodkit.probes.gallery.GALLERY_SIZE", 1)


def get_source_summary(result, model="model"):
    return result.results["models"][model]["domains"]["source"]


@pytest.mark.slow
def test_planted_dependency_ranks_first_and_is_not_significant_for_unbiased_detector(biased, tiny, streets):
    result = probe(
        biased, streets / "planted:split=train", compare=tiny, probes="suppression", images=70, statistics="paper"
    )
    top_pair = get_source_summary(result, "before")["suppression"]["pairs"][0]
    assert (top_pair["class"], top_pair["background"], top_pair["verdict"]) == ("person", "wall", "significant")
    pairs = get_source_summary(result, "after")["suppression"]["pairs"]
    unbiased_pair = next(pair for pair in pairs if (pair["class"], pair["background"]) == ("person", "wall"))
    assert unbiased_pair["drop_rate"] < top_pair["drop_rate"] / 2
    assert unbiased_pair["verdict"] == "not significant"
    paper_pairs = {(p["class"], p["background"]): p for p in get_source_summary(result, "before")["paper"]["pairs"]}
    assert paper_pairs["person", "wall"]["reported"]
    assert all(pair["reported"] == (pair["p"] < 0.05 and pair["drop_rate"] >= 0.08) for pair in paper_pairs.values())
    assert (
        "it relies on the background. Measured on 206 labelled objects in 70 images. With wall suppressed"
        in result.results["answer"][0]
    )


@pytest.mark.slow
@pytest.mark.render_plots
def test_all_probes_run_on_two_domains_and_two_models(biased, tiny, streets, monkeypatch):
    monkeypatch.setattr("sfodkit.probes.causal.MIN_OBJECTS", 16)
    options = {"images": 10, "cam_conf": 0.3, "cam_objects": 16, "trials": 2, "statistics": "paper"}
    result = probe(biased, streets / "planted", streets / "clear", compare=tiny, **options)
    run = get_source_summary(result, "before")
    assert json.loads((result.folder / "results.json").read_text()) == result.results
    assert run["swap"]["map50"] < run["map50"]
    assert run["cam"]["objects"] == 16
    kept = [row["background_kept"] for row in run["cam"]["bins"]]
    assert kept == sorted(kept)
    assert run["cam"]["bins"][0]["drop_rate"] > run["cam"]["bins"][-1]["drop_rate"]
    assert [change["domain"] for change in result.results["changes"]] == ["source", "target"]
    association = result.results["models"]["after"]["association"]
    assert {(point["domain"], point["part"]) for point in association["embedding"]} == {
        (domain, part) for domain in ("source", "target") for part in ("object", "context")
    }
    assert len(association["cases"]) == len(association["paper_cases"]) == 4
    paper_ratios, default_ratios = run["paper"]["hit_ratios"], run["cam"]["hit_ratios"]
    assert all(
        paper_row["bg_mean"] > default_row["bg_mean"]
        for paper_row, default_row in zip(paper_ratios, default_ratios, strict=True)
    )
    assert "no_graph" not in run["paper"]
    tables = {file.stem for file in (result.folder / "tables").iterdir()}
    assert {"overview", "swap_trials", "suppression_pairs", "cam_bins", "association_cases"} <= tables
    page = (result.folder / "report.html").read_text()
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}
    for caption in ("the top pairs. A star", "information loss", "drop rate in each bin", "at the deepest stage"):
        assert re.search(rf'src="data:image/png;base64,iVBOR[^"]+" alt="[^"]*{caption}', page)
    headline = re.search(r'<div class="lead.*?<p>(.*?)</p>', page, re.DOTALL)[1]
    assert re.findall(r"in the (\w+) domain", headline) == ["source", "target"] * 2


@pytest.mark.slow
def test_pc_algorithm_recovers_planted_graph():
    size, marked, noise, outcome_noise = np.random.default_rng(0).normal(size=(4, 2000))
    kept = marked + noise
    edges = find_edges({OUTCOME: size + kept + 3 * outcome_noise, "F": size, "A": marked, "B": kept})
    assert {(edge["from"], edge["to"]) for edge in edges if edge["directed"]} == {("F", OUTCOME), ("B", OUTCOME)}
    assert [(edge["from"], edge["to"]) for edge in edges if not edge["directed"]] == [("A", "B")]


@pytest.mark.slow
def test_clean_map50_equals_val_map50(tiny, streets):
    result = probe(tiny, streets / "clear", probes="activation")
    assert get_source_summary(result)["map50"] == pytest.approx(evaluate(tiny, streets / "clear").map50, abs=1e-4)


def test_too_few_true_positives_give_no_verdict(tiny, streets):
    assert "too few for a verdict" in probe(tiny, streets / "clear", probes="swap", images=1).results["answer"][0]


@pytest.mark.slow
def test_yolo_skips_cam_with_reason_unless_requested(streets):
    options = {"images": 1, "trials": 2}
    result = probe(families.build("yolo11n"), streets / "clear", **options)
    assert "NMS" in get_source_summary(result)["cam"]["skipped"]
    assert "NMS" in result.results["models"]["model"]["association"]["skipped"]
    assert result.results["overview"][0]["cam_effect"] is None
    assert "NMS" not in str(probe(families.build("yolo11n"), streets / "clear", cam=True, **options))


@pytest.mark.slow
def test_trained_yolo_has_nonconstant_cams(real_data):
    options = {"probes": "cam", "cam_conf": 0.75, "cam_objects": 16, "images": 16, "imgsz": 320, "datasets": real_data}
    bins = get_source_summary(probe(real_data.parent / "models/yolo11n-kitti.pt", "kitti_semantics", **options))["cam"][
        "bins"
    ]
    # Without a gradient through NMS the maps would be constant, and no bin would keep any background.
    assert 0 < bins[0]["background_kept"] < 0.05 < 0.3 < bins[-1]["background_kept"]


def test_dataset_without_masks_runs_only_swap_and_activation(tiny, streets):
    dataset = open_dataset(streets / "clear")
    boxes = replace(
        dataset, samples=[replace(sample, instances=None, backgrounds=None) for sample in dataset.samples[:6]]
    )
    result = probe(tiny, boxes, trials=2)
    completed_probes = [
        name
        for name in ("swap", "suppression", "cam", "activation")
        if "skipped" not in get_source_summary(result)[name]
    ]
    assert completed_probes == ["swap", "activation"]
    assert "boxes were used as instance masks" in (result.folder / "report.html").read_text()
    with pytest.raises(SfodkitError, match="no masks of background classes; supported probes: swap, activation"):
        probe(tiny, boxes, probes="suppression")


@pytest.mark.slow
def test_interrupted_probe_resumes_to_same_results(tiny, biased, streets, monkeypatch):
    options = {"images": 10, "trials": 2, "cam_conf": 0.3, "cam_objects": 14}
    expected = probe(tiny, streets / "clear", **options)
    measured, measure_image = [], ProbeRun._measure_image

    def interrupt_fourth_image(run, index, cam_budget):
        measured.append(index)
        if len(measured) == 4:
            raise KeyboardInterrupt
        return measure_image(run, index, cam_budget)

    monkeypatch.setattr(ProbeRun, "_measure_image", interrupt_fourth_image)
    with pytest.raises(KeyboardInterrupt):
        probe(tiny, streets / "clear", out="stopped", **options)
    with pytest.raises(SfodkitError, match=r"conf was 0\.25 and is 0\.5"):
        probe(tiny, streets / "clear", out="stopped", resume=True, conf=0.5, **options)
    with pytest.raises(SfodkitError, match="model weights was"):
        probe(biased, streets / "clear", out="stopped", resume=True, **options)
    assert probe(tiny, streets / "clear", out="stopped", resume=True, **options).results == expected.results
    assert len(measured) == 11


@pytest.mark.slow
@pytest.mark.render_plots
def test_class_names_are_escaped_in_page_plots_and_tables(tiny, streets):
    name = r"=1+1<script>$\x$"
    model = Adapter.wrap(tiny, [name, "person"])
    output_directory = probe(
        model, streets / "clear", class_map={"car": name}, probes="swap,suppression", trials=2, images=16
    ).folder
    page = (output_directory / "report.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert "data:image/png;base64,iVBOR" in page
    with Path(output_directory, "tables/suppression_pairs.csv").open() as file:
        assert {row["class"] for row in csv.DictReader(file)} == {f"'{name}", "person"}


def test_unlabelled_images_are_probed_against_pseudo_labels(tiny, streets):
    result = probe(tiny, streets / "clear/leftImg8bit/val", images=8, trials=2)
    (row,) = result.results["overview"]
    assert row["true_positives"] == row["objects"] > 10
    assert row["map50_swapped"] < row["map50"] == pytest.approx(1)
    assert 0 < row["background_share"] < 1
    page = (result.folder / "report.html").read_text()
    assert "its high-confidence detections" in page
    assert page.index("<img") < page.index("<table")


def test_compared_models_share_one_input_size_and_keep_every_class(tiny, streets):
    reduced = tiny.with_classes([0]).configure(imgsz=64)
    result = probe(tiny, streets / "clear", compare=reduced, images=4, probes="activation")
    assert result.results["comparison"]["imgsz"] == 256
    assert (
        set(get_source_summary(result, "before")["classes"])
        == set(get_source_summary(result, "after")["classes"])
        == {"car", "person"}
    )
