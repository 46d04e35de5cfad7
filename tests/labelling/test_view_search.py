import layouts
import numpy as np
import pytest
import torch
from runs import make_soft_boxes

from sfodkit import Adapter
from sfodkit.data import ImageRef, list_images
from sfodkit.data.cache import ImageCache
from sfodkit.labelling import Labeller
from sfodkit.labelling.rescoring import restrict_classes
from sfodkit.labelling.view_search import ViewConfig, compute_view_qualities, search_views
from sfodkit.selection.calibration import shift_class_biases

CONFIG = ViewConfig()


def build_labeller(adapter):
    return Labeller(ImageCache(adapter.facts.input), adapter.device)


def test_view_quality_penalises_low_recall_and_false_positives():
    confident, low_recall, false_positives = [0.8] * 10 + [0] * 30, [0.2] * 2 + [0] * 38, [0.3] * 10 + [0.6] * 30
    qualities = compute_view_qualities(torch.tensor([confident, confident, confident, low_recall, false_positives]))
    assert qualities[0] > 1.5 * max(qualities[3:])


def test_greyscale_images_get_inverted_views(tiny, streets):
    coloured = list_images(streets / "clear")[:3]
    grey = [ImageRef(layouts.write(f"{n}.png", image.read()[..., 1])) for n, image in enumerate(coloured)]
    preprocessings = (
        {v.preprocessing for v in search_views(tiny, images, build_labeller(tiny), CONFIG).labelling_views}
        for images in (coloured, grey)
    )
    assert ["inverted" in used for used in preprocessings] == [False, True]


def test_low_recall_detector_gets_scales_near_one(tiny, streets):
    low_recall = shift_class_biases(tiny, [0, 1], -5)
    views = search_views(
        low_recall, list_images(streets / "clear")[:6], build_labeller(low_recall), CONFIG
    ).labelling_views
    assert {view.zoom for view in views} == {0.7, 1, 1.4}


@pytest.mark.parametrize(("name", "small"), [("drawings", False), ("bdd100k", True)])
@pytest.mark.slow
def test_view_scales_follow_object_sizes(real_data, name, small):
    source = Adapter.load(real_data / "../models/yolo11n-coco.pt").copy()
    views = search_views(
        source, list_images(real_data / name)[::16][:6], build_labeller(source), CONFIG
    ).labelling_views
    assert (np.mean([view.zoom for view in views]) > 1) == small


def test_restrict_classes_transfers_score_of_excluded_class():
    detections = make_soft_boxes([0, 0, 9, 9, 0.01, 0.09, 0.8], [0, 0, 9, 9, 0.5, 0.0, 0.0])  # person, car, boat
    actual = restrict_classes(detections, [1, 0])
    assert actual.labels.tolist() == [0, 1]
    assert actual.scores.tolist() == pytest.approx([(0.09 * 0.8 * 0.9) ** 0.5, 0.5])
