import math
from pathlib import Path

import families
import pytest
import torch
from click.testing import CliRunner
from runs import QUICK, have_equal_weights, read_losses, read_results

from sfodkit import Adapter, Callback, CollapseError, adapt, evaluate
from sfodkit.cli import commands
from sfodkit.config import BUILT_IN_METHODS
from sfodkit.data import list_images
from sfodkit.data.transforms.mosaics import Mosaics
from sfodkit.labelling import Ensemble
from sfodkit.methods import irg
from sfodkit.registry import METHODS

PAPER_METHODS = ["simple-sfod", "simple-sfod-fixed", "simple-sfod-mosaic", "pets", "sf-yolo"]
SHORT_RUN = QUICK | {"steps": 9, "rounds": 3, "bn": "adapt", "threshold": 0.2}
IRG_RUN = QUICK | {"method": "irg", "steps": 2, "rounds": 1, "batch": 1, "threshold": 0.05, "precision": "fp32"}


def read_loss_names(result):
    return set((result.folder / "results.csv").read_text().splitlines()[0].split(","))


class BiasRecorder(Callback):
    """Records one bias of the student and of the teacher at the start and end of each stage."""

    def __init__(self):
        self.starts, self.ends = {}, {}

    def on_stage_start(self, progress):
        self.starts[progress.step] = get_bias(progress.student), get_bias(progress.teacher)

    def on_stage_end(self, progress):
        self.ends[progress.step] = get_bias(progress.student), get_bias(progress.teacher)


def get_bias(adapter):
    return adapter.model.head.bias[0].item()


def test_built_in_methods_match_registry():
    built_in = {name for name, method_class in METHODS.items.items() if method_class.__module__.startswith("sfodkit.")}
    assert built_in == set(BUILT_IN_METHODS)


@pytest.mark.parametrize("method", PAPER_METHODS)
@pytest.mark.slow
def test_clean_and_paerl_apply_independently(tiny, few, method):
    options = SHORT_RUN | {"method": method, "steps": 2, "rounds": 2}
    plain, clean, paerl = (adapt(tiny, few, **options | flags) for flags in ({}, {"clean": True}, {"paerl": True}))
    assert ["clean" in read_loss_names(result) for result in (plain, clean, paerl)] == [False, True, False]
    assert not any(have_equal_weights(plain.adapter, other) for other in (tiny, clean.adapter, paerl.adapter))


@pytest.mark.parametrize(
    ("method", "grid", "erases", "view_count", "ensemble_count"),
    [
        ("simple-sfod", (1, 1), True, 1, 3),
        ("simple-sfod-fixed", (1, 1), True, 1, 1),
        ("simple-sfod-mosaic", (2, 2), True, 1, 1),
        ("sf-yolo", (2, 2), False, 1, 3),
        ("pets", (1, 1), True, 1, 5),  # from the second round on it has two teachers
        ("mean-teacher", (1, 2), False, 3, 3),
    ],
)
def test_method_uses_its_augmentation_and_ensembles(
    tiny, few, monkeypatch, method, grid, erases, view_count, ensemble_count
):
    augmentations, ensembles, batch, detect = set(), {}, Mosaics.build_batch, Ensemble.detect
    monkeypatch.setattr(
        Mosaics, "build_batch", lambda self, *rest: augmentations.add(self.augmentation) or batch(self, *rest)
    )
    monkeypatch.setattr(Ensemble, "detect", lambda self, images: detect(ensembles.setdefault(id(self), self), images))
    rounds = read_results(adapt(tiny, few, **SHORT_RUN | {"method": method}))["rounds"]
    assert [(entry.grid, entry.erase) for entry in augmentations] == [(grid, erases)]
    assert [len(ensemble.members) for ensemble in ensembles.values()] == [view_count] * ensemble_count
    assert (rounds[0]["thresholds"] != rounds[2]["thresholds"]) == (method == "mean-teacher")


def test_pets_exchanges_weights_after_warm_up(tiny, few):
    adapt(
        tiny, few, callbacks=[recorder := BiasRecorder()], **SHORT_RUN | {"method": "pets", "steps": 10, "rounds": 10}
    )
    assert recorder.starts[1] == recorder.ends[1]
    assert recorder.starts[2] == (get_bias(tiny), recorder.ends[2][1]) != recorder.ends[2]
    assert recorder.starts[3] == (recorder.ends[2][0], recorder.ends[3][1])


def test_sf_yolo_interpolates_student_towards_teacher(tiny, few):
    adapt(tiny, few, callbacks=[recorder := BiasRecorder()], **SHORT_RUN | {"method": "sf-yolo", "lr": 0.05})
    student, teacher = recorder.ends[3]
    assert abs(student - teacher) > 1e-3
    assert recorder.starts[3] == pytest.approx(((student + teacher) / 2, teacher), abs=1e-6)


@pytest.mark.slow
def test_collapsed_result_is_saved_as_adapted_only_without_selection(tiny, streets):
    tiny.save("tiny.pt")
    Path("images.txt").write_text("\n".join(str(image.path) for image in list_images(streets / "clear")[:20]))
    command = "adapt --weights tiny.pt --tgt images.txt --method mean-teacher --steps 6 --lr 1 --bn freeze"
    rejected, forced = (CliRunner().invoke(commands, f"{command} {flag}".split()) for flag in ("", "--no-select"))
    assert (rejected.exit_code, forced.exit_code) == (1, 0)
    assert "The result of mean-teacher has collapsed: its agreement" in rejected.stderr
    assert [file.name for file in Path("runs/adapt/weights").iterdir()] == ["collapsed.pt"]
    saved = Adapter.load("runs/adapt2/weights/adapted.pt")
    assert have_equal_weights(saved, Adapter.load("runs/adapt/weights/collapsed.pt"))
    assert evaluate(saved, streets / "clear").map50 < 0.5 * evaluate(tiny, streets / "clear").map50
    with pytest.raises(CollapseError):
        adapt(out="runs/adapt", resume=True)


@pytest.mark.slow
def test_collapse_check_keeps_weights_of_stable_result(tiny, streets):
    images, options = list_images(streets / "clear")[:20], SHORT_RUN | {"bn": "freeze"}
    checked, unchecked = (adapt(tiny, images, **options | {"select": select}) for select in (True, False))
    assert have_equal_weights(checked.adapter, unchecked.adapter)
    assert read_results(checked)["selection"]["chosen"] == "last"


@pytest.mark.slow
def test_each_irg_loss_changes_weights(few, monkeypatch):
    model, original_forward = families.build("own-rcnn"), irg.RelationGraph.forward
    baseline = adapt(model, few, **IRG_RUN)
    assert baseline.adapter.state_dict().keys() == model.state_dict().keys()
    for term in ("distillation", "graph", "contrast"):
        assert term in read_loss_names(baseline)

        def forward_without_term(*args, term=term):
            return {name: loss for name, loss in original_forward(*args).items() if name != term}

        monkeypatch.setattr(irg.RelationGraph, "forward", forward_without_term)
        assert not have_equal_weights(baseline.adapter, adapt(model, few, **IRG_RUN).adapter), term


@pytest.mark.slow
def test_irg_supports_clean_and_paerl_in_bf16(few):
    options = IRG_RUN | {"steps": 1, "clean": True, "paerl": True, "precision": "bf16"}
    bf16_losses, fp32_losses, plain = (
        read_losses(adapt(families.build("own-rcnn"), few, **settings))[0]
        for settings in (options, options | {"precision": "fp32"}, IRG_RUN | {"steps": 1})
    )
    assert bf16_losses.keys() - plain.keys() == {"clean"}
    assert {term for term in plain if plain[term] != fp32_losses[term]} == {"class", "loss"}
    assert 0 < abs(bf16_losses["contrast"] / fp32_losses["contrast"] - 1) < 0.2


def test_region_logits_match_candidate_scores():
    adapter = families.build("own-rcnn")
    batch = adapter.preprocess([families.render_street()])
    regions = adapter.regions(batch)
    assert regions.features.shape[1] == adapter.facts.region_width
    expected = adapter.candidates(batch, regions.proposals)[0].scores
    actual = adapter.classify_regions(regions.features).softmax(1)[:, :-1]
    torch.testing.assert_close(actual[expected > 0], expected[expected > 0])


def test_irg_losses_match_closed_form():
    target, logits = torch.tensor([[0.5, 0.5]]).log().requires_grad_(), torch.tensor([[0.25, 0.75]]).log()
    divergence = irg.compute_kl_divergence(target, logits)
    assert (float(divergence), divergence.requires_grad) == (pytest.approx(0.5 * math.log(4 / 3)), False)
    identity, affinities = torch.eye(3), torch.tensor([[1, 0.6, 0], [0.6, 1, 0], [0, 0.4, 1]])
    assert irg.compute_contrastive_loss(identity, identity, identity) == pytest.approx(0, abs=1e-4)
    assert irg.compute_contrastive_loss(identity, identity, affinities) == pytest.approx(
        1 / 3 / irg.TEMPERATURE, abs=1e-3
    )
