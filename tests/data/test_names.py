import pytest

from sfodkit import SfodkitError
from sfodkit.data.names import match_classes


def test_matching_ignores_case_and_spacing_and_uses_synonyms():
    match = match_classes(["Pedestrian", "cyclist", "traffic_light"], ["Traffic Light", "person", "bus"])
    assert (match.names, match.index_by_model_label) == (("Traffic Light", "person"), {0: 1, 2: 0})
    assert match.left_out == {"cyclist": "not in the dataset", "bus": "not in the model"}


def test_exact_match_precedes_synonym():
    assert match_classes(["car"], ["vehicle", "car"]).index_by_dataset_name == {"car": 0}


def test_class_map_merges_classes_on_both_sides():
    match = match_classes(["car", "van"], ["car", "truck"], {"Van": "car", "truck": "car"})
    assert (match.index_by_model_label, match.index_by_dataset_name) == ({0: 0, 1: 0}, {"car": 0, "truck": 0})


def test_classes_argument_restricts_match():
    model, dataset = ["car", "person", "tram"], ["car", "pedestrian"]
    match = match_classes(model, dataset, classes=["person", "tram"])
    assert (match.names, match.left_out) == (("pedestrian",), {"car": "not asked for", "tram": "not in the dataset"})
    with pytest.raises(SfodkitError, match="did you mean 'car'"):
        match_classes(model, dataset, classes=["cars"])


def test_names_that_collide_after_normalisation_match_exactly():
    names = ["K", "k", "-", "_", "1-1", "11"]
    match = match_classes(names[::-1], names)
    assert {names[::-1][label]: match.names[index] for label, index in match.index_by_model_label.items()} == {
        n: n for n in names
    }
    assert match_classes(["K"], names).index_by_dataset_name == {"K": 0}
    assert match_classes(names, names, classes=["k"]).names == ("k",)
    assert match_classes(["car"], ["Car", "car"], {"Car": "car"}).index_by_dataset_name == {"Car": 0, "car": 0}
