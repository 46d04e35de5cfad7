"""Each probe measurement against a constructed case or an independent implementation."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torchcam.methods import SmoothGradCAMpp

from sfodkit import open_dataset
from sfodkit.data import Object, Sample
from sfodkit.data.names import match_classes
from sfodkit.inputs import Batch
from sfodkit.metrics.matching import GroundTruth
from sfodkit.probes import activation, association, cam, maps, statistics, suppression, swap
from sfodkit.probes.backgrounds import KINDS, Backgrounds
from sfodkit.probes.drops import DropOutcome, classify_outcomes, match_true_positives
from sfodkit.probes.image import ProbedImage
from sfodkit.probes.mmd import compute_mmd
from sfodkit.structures import Boxes


@pytest.fixture
def probed_images(tiny, streets):
    dataset = open_dataset(streets / "clear")
    match = match_classes(tiny.names, dataset.names)
    images = [ProbedImage(tiny.for_inference(), sample, match, 0.25, 8) for sample in dataset.samples[:8]]
    return [probed for probed in images if len(probed.hits)]


@pytest.mark.parametrize(
    ("box", "label", "expected"),
    [
        ((0, 0, 10, 10), 0, DropOutcome.KEPT),
        ((0, 0, 4, 3), 0, DropOutcome.KEPT),
        ((0, 0, 3, 3), 0, DropOutcome.LOST),
        ((0, 0, 10, 10), 1, DropOutcome.CLASS_CHANGED),
        ((6, 0, 18, 10), 0, DropOutcome.OTHER_OBJECT),
    ],
)
def test_drop_outcome_follows_class_and_iou(box, label, expected):
    match = match_classes(["car", "bus"], ["car", "bus"])
    ground_truth = GroundTruth.from_sample(
        Sample(None, [Object("car", (0, 0, 10, 10)), Object("car", (8, 0, 18, 10))]), match
    )
    hits = match_true_positives(
        Boxes.from_annotations([(0, 0, 10, 10), (0, 0, 10, 9), (8, 0, 18, 10)], [0, 0, 1]), ground_truth
    )
    assert hits.objects.tolist() == [0]
    assert classify_outcomes(Boxes.from_annotations([box], [label]), ground_truth, hits.objects)[0].tolist() == [
        expected
    ]


def test_empty_mask_keeps_and_full_mask_drops_all_true_positives(probed_images):
    assert len(probed_images) > 4
    for probed in probed_images:
        empty_mask = probed.compute_coverage(probed.valid) < 0
        kept, lost = (
            probed.classify_outcomes(candidates)[0] for candidates in probed.forward_zeroed([empty_mask, ~empty_mask])
        )
        assert (kept == DropOutcome.KEPT).all()
        assert (lost != DropOutcome.KEPT).all()


def test_batched_suppression_matches_unbatched_loop(probed_images):
    for probed in probed_images:
        record, adapter = suppression.measure_image(probed, [0]), probed.adapter
        for label, cells in suppression.get_class_cells(probed).items():
            with adapter.intervene(adapter.facts.layers.shallow, lambda features, cells=cells: features * ~cells):
                detections = adapter.predict([probed.sample.image.read()], 0.25)[0]
            expected = classify_outcomes(probed.map_labels(detections), probed.ground_truth, probed.hits.objects)[0]
            assert record[f"zeroed_{label}"].tolist() == expected.tolist()


def test_control_cells_match_area_and_exclude_objects():
    background, cells = torch.ones(20, 40, dtype=torch.bool), torch.zeros(20, 40, dtype=torch.bool)
    background[:5], cells[15:] = False, True
    control = suppression.sample_control_cells(cells, background, np.random.default_rng(0))
    assert (control.sum(), (control & cells).sum(), control[:5].sum()) == (200, 0, 0)
    cells[9:] = True
    control = suppression.sample_control_cells(cells, background, np.random.default_rng(0))
    assert (control.sum(), control[5:9].sum(), control[:5].sum()) == (440, 160, 0)


def test_paste_objects_keeps_only_object_pixels(probed_images):
    probed = probed_images[0]
    canvas = swap.paste_objects(probed, np.zeros((128, 256, 3), np.uint8))
    assert torch.equal(canvas, probed.batch.pixels[0] * torch.from_numpy(probed.sample.instances() >= 1000))


@pytest.mark.parametrize("source", [*KINDS, "directory"])
def test_backgrounds_repeat_across_domains_and_differ_between_trials(source, streets):
    source = str(streets / "clear/leftImg8bit") if source == "directory" else source
    first, repeated, other = (Backgrounds(source, 0).generate(trial, 5, (40, 90)) for trial in (1, 1, 2))
    assert first.shape == (40, 90, 3)
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)


def test_background_activation_fraction_matches_known_maps(probed_images):
    probed = probed_images[0]
    fractions = []
    for heatmap in (probed.foreground, 1 - probed.foreground, torch.rand_like(probed.foreground)):
        probed.feature_maps[probed.adapter.facts.layers.last] = heatmap[None, None]
        fractions.append((record := activation.measure_image(probed))["activation_share"].item())
    assert fractions == pytest.approx([0, 1, record["area_share"].item()], abs=0.01)


class CandidateLogits(torch.nn.Module):
    """One candidate's class logits, as the classifier that torchcam expects."""

    def __init__(self, adapter, row):
        super().__init__()
        self.model, self.row = adapter.model, row

    def forward(self, pixels):
        return self.model(pixels)[0][:, self.row]


def test_cam_agrees_with_torchcam(probed_images):
    """Use one noise sample: with more, torchcam weights by the last sample's gradient instead of the mean."""
    probed = probed_images[0]
    best, layer = probed.detections[:1], probed.adapter.facts.layers.stages[2]
    torch.manual_seed(1)
    noise = torch.distributions.Normal(0, 0.05).sample(probed.batch.pixels.shape)
    actual = maps.compute_smooth_grad_cams(probed, torch.tensor([0]), noise)[0][layer]
    classifier = CandidateLogits(probed.adapter.copy().requires_grad_(True), int(best.candidates))
    with SmoothGradCAMpp(classifier, f"model.{layer}", num_samples=1, std=0.05, input_shape=(3, 128, 256)) as extractor:
        classifier(probed.batch.pixels)
        clean = extractor.hook_a[0].clone()
        torch.manual_seed(1)
        weights = extractor._get_weights(int(best.labels), eps=1e-30)[0]
    expected = extractor._normalize((weights[..., None, None] * clean).sum(1).relu())[0]
    assert actual.std() > 0.01
    torch.testing.assert_close(actual, expected.detach(), atol=2e-3, rtol=0)


def test_cam_of_several_noise_samples_matches_naive_loop():
    activation, gradients = torch.rand(3, 2, 2), torch.randn(4, 3, 2, 2) * 0.2
    expected = torch.zeros(2, 2)
    for channel, values in enumerate(activation):
        first, second, third = ((gradients[:, channel] ** power).mean(0).flatten() for power in (1, 2, 3))
        shared = sum(a * d for a, d in zip(values.flatten(), third))
        expected += values * sum(d2 / (2 * d2 + shared) * max(d1, 0) for d1, d2 in zip(first, second))
    expected = (expected - expected.min()) / (expected.max() - expected.min())
    torch.testing.assert_close(maps.compute_cam(activation, gradients), expected)


def test_two_stage_scores_repeat_on_reused_proposals():
    from families import build, render_street

    adapter = build("frcnn-r18")
    batch = adapter.preprocess([render_street()])
    clean = adapter.candidates(batch)[0]
    repeated = adapter.candidates(Batch(batch.pixels, batch.letterboxes), [clean.proposals[[3, 1]]])[0]
    torch.testing.assert_close(repeated.scores, clean.scores[[3, 1]])


def test_ablation_map_peaks_on_object(probed_images):
    probed = probed_images[0]
    best = int(probed.hits.detections[0])
    heatmap = maps.compute_ablation_map(probed, best)
    left, top, right, bottom = (probed.detections.xyxy[best] / 2).round().int().tolist()
    assert heatmap[top:bottom, left:right].mean() > 5 * heatmap.mean()


def test_eigen_cam_peaks_on_outlier_cell():
    features = torch.randn(8, 6, 6) * 0.01
    features[:, 2, 3] -= 5
    assert maps.compute_eigen_cam(features).argmax() == 2 * 6 + 3


@pytest.mark.parametrize("kernel", ["multiscale", "rbf"])
def test_mmd_matches_naive_loop(kernel):
    rng = np.random.default_rng(0)
    x, y = rng.normal(0, 1, (5, 3)), rng.normal(1, 1, (7, 3))

    def compute_kernel_mean(first, second):
        distances = [sum((p - q) ** 2 for p, q in zip(a, b)) for a in first for b in second]
        if kernel == "rbf":
            return np.mean([sum(math.exp(-d / (2 * a)) for a in (10, 15, 20, 50)) for d in distances])
        return np.mean([sum(a * a / (a * a + d) for a in (0.2, 0.5, 0.9, 1.3)) for d in distances])

    expected = compute_kernel_mean(x, x) + compute_kernel_mean(y, y) - 2 * compute_kernel_mean(x, y)
    assert compute_mmd(x, y, kernel, scale=20 if kernel == "rbf" else 1) == pytest.approx(expected)
    assert compute_mmd(1000 * x, 1000 * y, kernel) == pytest.approx(compute_mmd(x, y, kernel))


def test_backdoor_effect_weights_strata_by_population():
    gain, strata = np.array([1] * 9 + [0]), np.array([0] * 9 + [1])
    effect = cam.compute_backdoor_effect(gain, strata, np.arange(10), np.array([0.2, 0.6, 0.2]))
    assert (effect["effect"], effect["strata_coverage"]) == pytest.approx((0.25, 0.8))


def test_holm_correction_matches_manual_values():
    assert statistics.adjust_holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


def test_confidence_interval_resamples_images():
    values = np.arange(20) % 2
    expected = statistics.compute_mean_with_interval("x", values, np.arange(20))
    assert statistics.compute_mean_with_interval("x", values.repeat(50), np.arange(20).repeat(50)) == expected
    assert (expected["x_low"], expected["x_high"]) == pytest.approx((0.3, 0.7), abs=0.06)


def test_paired_test_follows_shapiro_wilk():
    first, zeros = [1.0, 2, 3, 4, 5, 6], [0] * 6
    assert statistics.run_paired_test(first, zeros)["p"] == pytest.approx(stats.ttest_1samp(first, 0).pvalue)
    assert statistics.run_paired_test([*first[:5], 900], zeros)["test"] == "wilcoxon"
    assert statistics.run_paired_test([1] * 6, zeros)["p"] == 1


def build_pair(drop_rate, gap, count=240, seed=0):
    """Return a random pair whose object and context features have means `gap` apart."""
    rng = np.random.default_rng(seed)
    features = rng.normal(0, 1, (count, 2, 4)) + np.array([0, gap])[:, None]
    dropped, folds = rng.random(count) < drop_rate, np.arange(count) % association.FOLD_COUNT
    return association.Pair([features], dropped, folds, dropped, folds)


@pytest.mark.parametrize(
    ("source", "target", "expected_case"),
    [
        (build_pair(0.2, 3), build_pair(0.7, 3, seed=1), "C1"),
        (build_pair(0.7, 3), build_pair(0.2, 3, seed=1), "C2"),
        (build_pair(0.5, 3), build_pair(0.5, 3, seed=1), "C3"),
        (build_pair(0.5, 3), build_pair(0.5, 3, count=12), "not measurable"),
    ],
)
def test_domain_comparison_reports_gradient_direction(source, target, expected_case):
    rows = association.compare_domains({("car", "road"): source}, {("car", "road"): target})
    assert [row["case"] for row in rows if row["comparison"].startswith("gradient")] == [expected_case, expected_case]


def test_gradient_with_near_zero_denominator_is_not_measurable():
    separated, identical = build_pair(0.5, 3), build_pair(0.5, 0)
    identical.features[0][:, 1] = identical.features[0][:, 0]
    assert association.compute_gradient(identical, "rbf") is None
    d = association.compute_distances(separated, 0, "rbf")
    assert association.compute_gradient(separated, "rbf") == separated.dropped.mean() / (
        d["f2b"] + d["b2f"] - d["f2f"] - d["b2b"]
    )
