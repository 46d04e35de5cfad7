import json
import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import layouts
import manual
import numpy as np
import pytest
import torch
import yaml
from matplotlib.figure import Figure
from runs import FAST_AUTO_OPTIONS, QUICK, have_equal_weights, read_losses, read_results

import sfodkit
from sfodkit import Adapter, SfodkitError, adapt, evaluate, train
from sfodkit.engine.batchnorm import get_batch_norm_layers
from sfodkit.engine.objective import Objective
from sfodkit.methods import self_training
from sfodkit.runs.recipe import find_recipe, list_builtin_recipes
from sfodkit.runtime.files import INTERNAL_PREFIX
from sfodkit.structures import Boxes


@pytest.fixture(scope="module")
def baseline(tiny, streets, tmp_path_factory):
    """The result of a run with the `QUICK` settings on the images of the `few` fixture."""
    directory = tmp_path_factory.mktemp("baseline")
    images = sorted((streets / "foggy/leftImg8bit/train/rendered").iterdir())[:6]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SFODKIT_CACHE", str(directory / "cache"))
        patch.setattr(Figure, "savefig", lambda *_, **__: None)
        return adapt(tiny, images, out=directory / "run", **QUICK)


@pytest.mark.slow
def test_adapt_improves_map50_in_fog_and_writes_run_directory(tiny, streets, monkeypatch):
    original, ties = self_training.count_boxes_per_image, []

    def count_ties(detections, thresholds):
        all_boxes = Boxes.join(detections)
        ties.append(
            all_boxes.labels[all_boxes.scores == thresholds[all_boxes.labels]].bincount(minlength=2) / len(detections)
        )
        return original(detections, thresholds)

    monkeypatch.setattr(self_training, "count_boxes_per_image", count_ties)
    result = adapt(tiny, streets / "foggy", val=streets / "foggy", method="focus", steps=160, precision="fp32")
    assert result.after.map50 > result.before.map50 + 0.2
    assert result.after == evaluate(result.adapter, streets / "foggy")
    assert all(f"{100 * scores.map50:.1f}" in str(result) for scores in (result.before, result.after))
    files = {
        file.relative_to("runs/adapt").as_posix()
        for file in Path().rglob("*")
        if file.is_file() and not file.name.startswith(INTERNAL_PREFIX)
    }
    assert files == {"weights/adapted.pt", "config.yaml", "results.json", "results.csv", "report.html", "resume.pt"}
    rounds = json.loads(Path("runs/adapt/results.json").read_text())["rounds"]
    boxes_per_image = torch.tensor([list(entry["boxes_per_image"].values()) for entry in rounds])
    assert len(boxes_per_image) == 4
    # Rendered scenes give many equal scores, and a threshold keeps all the boxes that tie with it.
    assert (
        (boxes_per_image - torch.stack(ties) <= boxes_per_image[0] + 1e-6)
        & (boxes_per_image[0] <= boxes_per_image + 1e-6)
    ).all()


@pytest.mark.parametrize("method", ["auto", "focus"])
@pytest.mark.slow
def test_adapt_opens_no_label_or_source_image(tiny, streets, opened_files, method):
    opened_files.clear()
    options = {"method": method, "select": True, "method_options": FAST_AUTO_OPTIONS if method == "auto" else None}
    result = adapt(tiny, streets / "foggy", src=streets / "clear", **QUICK | options)
    assert len(read_losses(result)) == QUICK["steps"]
    directories = {
        str(Path(path).parent.relative_to(streets)) for path in opened_files if path.startswith(str(streets))
    }
    assert directories == {"foggy/leftImg8bit/train/rendered"}


@pytest.mark.slow
def test_val_and_workers_do_not_affect_weights(tiny, streets, few, baseline):
    expected = baseline.adapter
    assert have_equal_weights(expected, adapt(tiny, few, val=streets / "foggy", workers=3, **QUICK).adapter)
    assert not have_equal_weights(expected, tiny)


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"accumulate": 2}, {"crop": 64}, {"ema": 0.9}, {"bn": "live"}], ids=str
)
@pytest.mark.slow
def test_setting_changes_weights_deterministically(tiny, few, baseline, change):
    first, second = (adapt(tiny, few, **QUICK | change).adapter for _ in range(2))
    assert have_equal_weights(first, second)
    assert not have_equal_weights(first, baseline.adapter)


@pytest.mark.parametrize(
    ("change", "expected_terms"),
    [
        ({"clean": False}, {"clean"}),
        ({"paerl": False}, {"class"}),
        ({"prior": "source-map"}, {"clean"}),
        ({"loss_weights": "dice_weight=1"}, {"clean"}),
        ({"loss_weights": {"w_fg": 5}}, {"class"}),
        ({"ema": 0.9}, set()),
    ],
    ids=str,
)
@pytest.mark.slow
def test_setting_changes_only_its_loss_term(tiny, few, baseline, change, expected_terms):
    baseline_losses, changed_losses = read_losses(baseline)[0], read_losses(adapt(tiny, few, **QUICK | change))[0]
    assert {term for term in baseline_losses if changed_losses.get(term) != baseline_losses[term]} - {
        "loss"
    } == expected_terms


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.slow
def test_lower_precision_only_rounds_loss(tiny, few, precision):
    options = QUICK | {"steps": 1, "rounds": 1}
    exact, rounded = (
        read_losses(adapt(tiny, few, precision=name, **options))[0]["clean"] for name in ("fp32", precision)
    )
    assert rounded != exact
    assert rounded == pytest.approx(exact, rel=0.1)


@pytest.mark.parametrize("rounds", [1, 4])
@pytest.mark.slow
def test_rounds_sets_labelling_round_count(tiny, few, rounds):
    assert len(read_results(adapt(tiny, few, **QUICK | {"rounds": rounds}))["rounds"]) == rounds


@pytest.mark.slow
def test_lr_warms_up_then_decays(tiny, streets):
    learning_rates = [row["lr"] for row in read_losses(train(tiny, streets / "clear", steps=40, batch=1, lr=0.01))]
    assert learning_rates[:2] == pytest.approx([0.005, 0.01], rel=0.01)
    assert (learning_rates[20], learning_rates[-1]) == pytest.approx((0.0055, 0.001), rel=0.02)


@pytest.mark.slow
def test_classes_prunes_model_and_val_classes_filters_scores(tiny, streets, few):
    pruned = adapt(tiny, few, val=streets / "foggy", classes="pedestrian", **QUICK | {"threshold": 0.05})
    unpruned = adapt(tiny, few, val=streets / "foggy", val_classes="person", **QUICK)
    assert (pruned.adapter.names, Adapter.load(pruned.weights).names) == (("person",), ("person",))
    assert unpruned.adapter.names == ("car", "person")
    assert pruned.before.classes == unpruned.before.classes != {}
    assert list(unpruned.after.classes) == ["person"]
    with pytest.raises(SfodkitError, match="unknown class 'persn'; did you mean 'person'"):
        adapt(tiny, few, classes="car,persn")


def test_options_override_recipe_hyperparameters_by_key(tiny, few):
    layouts.write("custom.yaml", "adapt: {method_options: {max_steps: 7, doubt: 0.2}, loss_weights: {m: 9, beta: 1}}")
    result = adapt(tiny, few, recipe="custom.yaml", method_options="doubt=0.3", loss_weights={"m": 5}, paerl=True)
    config = yaml.safe_load((result.folder / "config.yaml").read_text())
    assert [config["method_options"][key] for key in ("max_steps", "doubt", "max_views")] == [7, 0.3, 8]
    assert [config["loss_weights"][key] for key in ("m", "beta", "w_fg")] == [5, 1, 2]
    assert adapt(tiny, resume=True).summary == result.summary
    for invalid_options in ({"method_options": "max_step=1"}, {"loss_weights": "w_gf=1"}):
        with pytest.raises(SfodkitError, match="did you mean"):
            adapt(tiny, few, **invalid_options)


def test_mean_teacher_equals_focus_without_clean_and_paerl(tiny, few):
    expected = adapt(tiny, few, **QUICK | {"method": "mean-teacher"}).adapter
    assert have_equal_weights(expected, adapt(tiny, few, clean=False, paerl=False, **QUICK).adapter)


@pytest.mark.slow
def test_bn_freeze_keeps_running_statistics(tiny, streets):
    result = adapt(tiny, streets / "clear", bn="freeze", **QUICK)
    assert all(map(torch.equal, result.adapter.buffers(), tiny.buffers()))
    assert not any(map(torch.equal, result.adapter.parameters(), tiny.parameters()))


def test_corrupt_images_are_skipped_and_reported(tiny, few):
    layouts.write(few / "<b>.jpg", "not an image")
    result = adapt(tiny, few, **QUICK)
    assert len(result.skipped) == 1
    assert "<b>.jpg" in result.skipped[0]
    assert "6 of 7 unlabelled" in result.summary
    assert "Skipped 1 unreadable" in str(result)
    assert "&lt;b&gt;.jpg" in (result.folder / "report.html").read_text()


def test_source_is_returned_without_detections(tiny):
    layouts.write("blank/1.png", np.full((128, 256, 3), 90, np.uint8))
    result = adapt(tiny, "blank", bn="freeze", **QUICK)
    assert "unchanged" in result.summary
    assert have_equal_weights(result.adapter, tiny)


def test_non_finite_step_does_not_update_teacher(tiny, few, monkeypatch):
    factors, original = iter([1, torch.nan, 1, 1]), Objective.forward
    monkeypatch.setattr(Objective, "forward", lambda *args: {"class": original(*args)["class"] * next(factors)})
    result = adapt(tiny, few, **QUICK)
    assert all(value.isfinite().all() for value in result.adapter.state_dict().values())
    assert [line[0] for line in (result.folder / "results.csv").read_text().splitlines()[1:]] == ["1", "3", "4"]


def test_runs_never_share_or_overwrite_directory(tiny, few):
    assert [adapt(tiny, few, method="adabn", select=False).folder.name for _ in range(2)] == ["adapt", "adapt2"]
    with pytest.raises(SfodkitError, match="already exists"):
        adapt(tiny, few, out="runs/adapt")


def test_summary_reports_used_image_count(tiny, streets):
    result = adapt(tiny, f"{streets}/foggy/leftImg8bit:split=all", method="adabn", select=False)
    assert "128 of 148 unlabelled" in result.summary


def test_invalid_settings_are_rejected(tiny, few):
    for settings, message in [({"step": 1}, "did you mean 'steps'"), ({"steps": 1, "epochs": 1}, "not both")]:
        with pytest.raises(SfodkitError, match=message):
            adapt(tiny, few, **settings)


def test_train_merges_and_filters_classes():
    layouts.kitti(Path("kitti"))
    options = {"arch": "tiny", "imgsz": 64, "steps": 1, "batch": 2}
    assert train(data="kitti:van=keep", class_map="van=car", **options).adapter.names == ("car",)
    assert train(data="kitti:van=keep", classes="Van", **options).adapter.names == ("van",)


@pytest.mark.parametrize("name", [name for name in list_builtin_recipes() if not name.startswith("context-")])
@pytest.mark.slow
def test_recipe_runs_on_native_layout(name):
    for layout in layouts.NAMED:
        layout(Path("datasets", layout.__name__))
    recipe = find_recipe(name)
    src, tgt = (data.partition(":")[0] for data in (recipe.src, recipe.tgt))
    # Only one case loads a real detector and the models of the published prior.
    model_options = {"arch": "yolo11"} if name == "kitti-to-cityscapes" else {"arch": "tiny", "prior": "boxes"}
    options = {"imgsz": 64, "method": "focus", "steps": 2, "batch": 2, "threshold": 1e-4}
    result = adapt(src=src, tgt=tgt, val=tgt, **model_options, **options)
    config = yaml.safe_load((result.folder / "config.yaml").read_text())
    assert (config["tgt"], config["val_classes"], config["steps"]) == (recipe.tgt, recipe.shared["classes"], 2)
    assert len(result.adapter.names) == len(recipe.shared["classes"])
    assert (result.after.protocol, result.after.classes["car"].objects > 0) == (recipe.shared["protocol"], True)
    assert (result.folder / "results.csv").read_text().count("\n") == 3


def test_custom_recipe_is_applied_and_validated(tiny, few):
    layouts.write("custom.yaml", "tgt: few\nadapt: {method: pets, select: false, epochs: 3, seed: 5}\n")
    config = yaml.safe_load((adapt(tiny, recipe="custom.yaml", steps=1).folder / "config.yaml").read_text())
    assert [config[key] for key in ("method", "seed", "steps", "epochs")] == ["pets", 5, 1, None]
    with pytest.raises(SfodkitError, match="did you mean 'imgsz'"):
        adapt(tiny, few, recipe=layouts.write("typo.yaml", "imgsize: 640"))


@pytest.mark.slow
def test_source_model_is_cached_until_data_changes(few, opened_files):
    layouts.kitti(Path("source"))

    def is_source_trained(**settings):
        opened_files.clear()
        adapt(src="source", tgt=few, arch="tiny", method="adabn", select=False, imgsz=64, batch=2, **settings)
        return any(path.startswith("source") for path in opened_files)

    assert [
        is_source_trained(steps=2),
        is_source_trained(steps=1),
        is_source_trained(steps=3),
        is_source_trained(src_steps=1),
    ] == [True, False, True, True]
    layouts.write("source/training/label_2/000000.txt", "Car 0 0 0 1 1 30 30 0 0 0 0 0 0 0")
    assert is_source_trained(steps=1)
    shutil.rmtree("source")
    assert not is_source_trained(steps=1)


@pytest.mark.slow
def test_documented_adapter_example_runs(monkeypatch):
    short_run = {"steps": 4, "batch": 2}
    monkeypatch.setattr(sfodkit, "train", lambda *args, **options: train(*args, **options | short_run))
    fast_adapt = partial(adapt, method_options=FAST_AUTO_OPTIONS)
    monkeypatch.setattr(sfodkit, "adapt", lambda *args, **options: fast_adapt(*args, **options | short_run))
    exec(manual.read_python_blocks("docs/adapters.md")[1], dict(manual.EXAMPLE))
    assert torch.load("tiny.pt")["sfodkit"]["names"] == ["car", "person"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("arch", ["yolo11n", "frcnn-r18", "effdet-d0"])
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_train_and_adapt_run_on_gpu(arch, precision, streets):
    model = Adapter.create(arch, ["car", "person"], 256, pretrained=False)
    trained = train(model, streets / "clear", steps=3, device="cuda").adapter
    options = {
        "method": "focus",
        "steps": 3,
        "threshold": 1e-3,
        "precision": precision,
        "device": "cuda",
        "select": False,
    }
    result = adapt(trained, streets / "foggy", val=streets / "foggy", **options)
    assert result.adapter.device.type == "cuda"
    assert Adapter.load(result.weights).device.type == "cpu"


@pytest.mark.slow
def test_small_batch_with_updated_statistics_warns(tiny, few, capsys):
    for settings, warned in (({}, True), ({"bn": "fixed"}, False), ({"batch": 4}, False)):
        adapt(tiny, few, **QUICK | settings)
        assert ("are noisy" in capsys.readouterr().err) == warned


def test_caller_rng_state_is_preserved(tiny, few):
    before = torch.get_rng_state()
    adapt(tiny, few, **QUICK)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow
def test_compile_gives_same_weights_and_is_removed_afterwards(tiny, few, monkeypatch):
    graphs, options = [], QUICK | {"precision": "fp32", "crop": 64}
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(1) or graph))
    compiled = adapt(tiny, few, compile=True, **options).adapter
    assert len(graphs) == 4  # one per block, regardless of the step count
    assert have_equal_weights(compiled, adapt(tiny, few, **options).adapter)
    assert not any("forward" in vars(module) for module in compiled.modules())


@pytest.mark.parametrize(("steps", "expected_count"), [(4, 48), (32, 64), (60, 100)])
@pytest.mark.slow
def test_short_run_limits_labelled_image_count(tiny, streets, steps, expected_count):
    result = adapt(
        tiny, streets / "foggy", method="mean-teacher", steps=steps, rounds=1, select=False, bn="live", threshold=0.05
    )
    assert re.search(r"to (\d+)", result.summary)[1] == str(expected_count)


@pytest.mark.parametrize("momentum", [0.001, None])
@pytest.mark.slow
def test_low_bn_momentum_is_raised_during_training(tiny, streets, momentum):
    low_momentum, reference = tiny.copy(), tiny.copy()
    for layer, reference_layer in zip(get_batch_norm_layers(low_momentum), get_batch_norm_layers(reference)):
        layer.momentum, reference_layer.momentum = momentum, 0.03
    actual, expected = (
        train(model, streets / "foggy", steps=3, batch=4).adapter for model in (low_momentum, reference)
    )
    assert have_equal_weights(actual, expected)
    assert get_batch_norm_layers(actual)[0].momentum == momentum


@pytest.mark.slow
def test_clean_gain_scales_clean_loss(tiny, few):
    def get_first_clean_loss(gain):
        model = tiny.copy()
        model.facts = replace(model.facts, clean_gain=gain)
        return read_losses(adapt(model, few, **QUICK))[0]["clean"]

    assert get_first_clean_loss(0.25) == pytest.approx(get_first_clean_loss(1) / 4, rel=1e-3)
