"""Visualisations of the probes' interventions and saliency maps."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import torch
from more_itertools import filter_map
from torch import Tensor
from torch.nn import functional

from sfodkit.data import Sample
from sfodkit.errors import UnreadableImage
from sfodkit.probes import activation, maps, swap
from sfodkit.probes.image import ProbedImage
from sfodkit.probes.run import ProbeRun
from sfodkit.report.drawing import draw_boxes, draw_heatmap
from sfodkit.structures import Pixels

GALLERY_SIZE, CANDIDATE_COUNT = 2, 12


@dataclass(frozen=True)
class GalleryItem:
    """The panels for one image's highest-scoring true positive."""

    name: str
    panels: dict[str, Pixels]  # by caption


def build_gallery(run: ProbeRun) -> list[GalleryItem]:
    measured = (index for index in run.get_image_order() if index not in run.records.excluded)
    with_hits = (index for index in measured if len(run.records.read(index, "label")["label"]))
    candidates = sorted(islice(with_hits, CANDIDATE_COUNT), key=lambda index: _is_crowded(run.dataset.samples[index]))
    return list(islice(filter_map(lambda index: _try_build_item(run, index), candidates), GALLERY_SIZE))


def _try_build_item(run: ProbeRun, index: int) -> GalleryItem | None:
    with suppress(UnreadableImage):  # deleted since it was measured
        return _build_item(run, index)
    return None


def _is_crowded(sample: Sample) -> bool:
    """Return whether boxes cover over half of `sample`, so that a background swap would hardly be visible."""
    areas = ((right - left) * (bottom - top) for left, top, right, bottom in (item.box for item in sample.objects))
    return sum(areas) > sample.size[0] * sample.size[1] / 2


def _build_item(run: ProbeRun, index: int) -> GalleryItem:
    probed, layers = run.load_image(index), run.adapter.facts.layers
    best_indices, image = probed.hits.detections[:1], _canvas_to_pixels(probed, probed.batch.pixels[0])
    heatmaps = {
        "channel mean": activation.compute_channel_mean(probed),
        "EigenCAM": maps.compute_eigen_cam(probed.feature_maps[layers.last][0]),
        "ablation map": maps.compute_ablation_map(probed, int(best_indices)),
    }
    if "cam" not in run.skipped:
        noise = maps.sample_noise(probed, (run.settings.seed, index))
        heatmaps["Smooth Grad-CAM++"] = maps.compute_smooth_grad_cams(probed, best_indices, noise)[0][layers.stages[-1]]
    panels = {"detection": image}
    if "swap" not in run.skipped:
        background = run.backgrounds.generate(0, index, probed.letterbox.resized)
        panels["background swapped"] = _canvas_to_pixels(probed, swap.paste_objects(probed, background))
    for caption, heatmap in heatmaps.items():
        resized = functional.interpolate(heatmap[None, None], probed.batch.size, mode="bilinear")[0, 0]
        panels[caption] = draw_heatmap(image, resized[probed.letterbox.window].cpu().numpy())
    box = probed.detections[best_indices].transform(probed.letterbox.scale_factors)
    annotated = {caption: draw_boxes(panel, box, run.adapter.names, width=500) for caption, panel in panels.items()}
    return GalleryItem(probed.sample.image.path.name, annotated)


def _canvas_to_pixels(probed: ProbedImage, canvas: Tensor) -> Pixels:
    return (
        (canvas[:, *probed.letterbox.window] * 255).round().to("cpu", torch.uint8).permute(1, 2, 0).contiguous().numpy()
    )
