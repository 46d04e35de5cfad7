"""Class handling: corrected labels, repeated names and pruning."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from runs import read_results

from sfodkit import SfodkitError, adapt, label, open_dataset, train
from sfodkit.api.tasks import make_task
from sfodkit.config import AdaptSettings
from sfodkit.data import list_images
from sfodkit.data.examples import make_names_unique
from sfodkit.engine.batchnorm import get_running_statistics
from sfodkit.methods.auto.labelled import LabelledAuto

FAST_AUTO = {"method_options": {"synthesis_steps": 1}}


def keep_class(dataset, name, declared_names):
    samples = [replace(s, objects=[item for item in s.objects if item.name == name]) for s in dataset.samples]
    return replace(dataset, samples=samples, names=declared_names)


def count_person_targets(model, images, labelled):
    """Return the number of person boxes among the first round's training targets."""
    method = LabelledAuto(make_task(model, images, AdaptSettings.from_layers(FAST_AUTO), labelled))
    method.start()
    method.next_stage(None)
    return sum(int((example.boxes.labels == model.names.index("person")).sum()) for example in method.examples())


@pytest.mark.parametrize("declared_names", [("car", "person"), ("car",)])
def test_deleted_class_is_excluded_from_corrected_images_and_copies(tiny, streets, declared_names):
    images = list_images(streets / "clear")[:6]
    label(tiny, images, out="export", format="coco")
    exported = open_dataset("export", "train")
    assert exported.count_objects()["person"]
    assert count_person_targets(tiny, images, keep_class(exported, "car", declared_names)) == 0


def test_only_undeclared_class_keeps_pseudo_labels_on_independently_labelled_images(tiny, streets):
    dataset = open_dataset(streets / "clear", "train").subsample_evenly(6)
    images = list_images(dataset)
    assert count_person_targets(tiny, images, keep_class(dataset, "car", ("car",))) > 0
    assert count_person_targets(tiny, images, keep_class(dataset, "car", ("car", "person"))) == 0


def test_yolo_export_lists_each_image_once_and_quotes_names(tiny, few):
    label(tiny, few, names=["1e3", 'a "b": c'], out="export")
    text = Path("export/data.yaml").read_text()
    assert yaml.safe_load(text) == {"train": "images/train", "val": [], "names": {0: "1e3", 1: 'a "b": c'}}
    assert '"1e3"' in text
    assert len(open_dataset("export", "val")) == len(open_dataset("export", "train")) == 6


@pytest.mark.parametrize("format", ["yolo", "coco"])
def test_repeated_names_are_exported_once_and_map_back_to_their_labels(tiny, streets, format):
    model, images = tiny.copy().configure(["N/A", "N/A"]), list_images(streets / "clear")[:4]
    labels = label(model, images, format=format, out="export")
    dataset = open_dataset("export", "train")
    assert dataset.names == ("N/A", "N/A (2)")
    task = make_task(model, images, AdaptSettings(), dataset)
    assert task.source.names == ("N/A", "N/A")
    assert [e.boxes.labels.tolist() for e in task.labelled] == [
        boxes.labels.tolist() for boxes in labels.boxes.values()
    ]
    assert train(model, dataset, steps=1, batch=2).adapter.names == ("N/A", "N/A")


def test_name_suffix_skips_existing_names():
    assert make_names_unique(["a", "a", "a (2)", "a"]) == ["a", "a (3)", "a (2)", "a (4)"]


@pytest.mark.parametrize("options", [{}, {"classes": "1"}, {"classes": "car,person"}])
def test_train_removes_classes_without_objects(tiny, streets, options):
    dataset = keep_class(open_dataset(streets / "clear", "train").subsample_evenly(20), "person", tiny.names)
    result = train(tiny, dataset, val=open_dataset(streets / "clear").subsample_evenly(12), steps=3, lr=1e-4, **options)
    assert result.adapter.names == ("person",)
    assert result.after.classes["person"].ap50 > 0.9 * result.before.classes["person"].ap50 > 0.3
    assert "class ids are now 0=person" in result.verdict


def test_train_on_narrow_dataset_keeps_accuracy_of_remaining_class(tiny, streets):
    dataset = keep_class(open_dataset(streets / "foggy", "train").subsample_evenly(3), "car", tiny.names)
    result = train(tiny, dataset, val=open_dataset(streets / "clear").subsample_evenly(12), steps=40, batch=4)
    assert result.after.map50 > 0.9 * result.before.map50 > 0.5
    statistics = [get_running_statistics(adapter) for adapter in (tiny, result.adapter)]
    assert all(map(torch.equal, *statistics))


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"classes": "person"}, "class ids are now 0=person"), ({"imgsz": 128}, "size is now 128")],
)
def test_result_with_other_class_ids_or_input_size_is_reported_as_changed(tiny, few, options, expected):
    result = adapt(tiny, few, **options)
    results = read_results(result)
    assert (result.changed, result.trained) == (results["changed"], results["trained"]) == (True, False)
    for text in (str(result), (result.folder / "report.html").read_text(), json.dumps(results)):
        assert expected in text
        assert "unchanged" not in text


def test_options_equal_to_model_values_leave_model_unchanged(tiny, few):
    result = adapt(tiny, few, classes=tiny.names, imgsz=max(tiny.facts.input.bounds))
    assert (result.changed, read_results(result)["modifications"]) == (False, [])


def test_repeated_key_with_different_values_is_rejected():
    with pytest.raises(SfodkitError, match="key 'van' more than one value"):
        AdaptSettings.from_layers({"class_map": "van=car,van=truck"})
