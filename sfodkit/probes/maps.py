"""Saliency maps: Smooth Grad-CAM++, ablation and EigenCAM."""

from collections.abc import Sequence
from itertools import pairwise, product

import torch
from torch import Tensor
from torchvision.ops import box_iou

from sfodkit.inputs import Batch
from sfodkit.probes.image import ProbedImage

NOISE_SAMPLE_COUNT = 4
NOISE_STD = 0.07  # of the pixel range; 0.3 in ImageNet-normalised units
ABLATION_GRID = 6  # cells per side, over a region three times the size of the box


def compute_cam(activation: Tensor, gradients: Tensor) -> Tensor:
    """Return Smooth Grad-CAM++ in 0..1, from the clean `activation` [C, H, W] and noisy `gradients` [N, C, H, W]."""
    squares = gradients * gradients
    first, second, third = gradients.mean(0), squares.mean(0), (squares * gradients).mean(0)
    denominator = 2 * second + (activation * third).sum((1, 2), keepdim=True)
    alpha = torch.where(denominator != 0, second / denominator, 0)
    weights = (alpha * first.relu()).sum((1, 2), keepdim=True)
    return _normalise_min_max((weights * activation).sum(0).relu())


def compute_smooth_grad_cams(probed: ProbedImage, detection_indices: Tensor, noise: Tensor) -> list[dict[str, Tensor]]:
    """Return a CAM at each backbone stage for each of `detection_indices`, which index `probed.detections`.

    NMS has no gradient, and `noise` changes which boxes survive it. So each detection is traced to its candidate, whose
    score is differentiated in the noisy copies, on the proposals of the clean pass.
    """
    adapter, layers, selected = probed.adapter, probed.adapter.facts.layers.stages, probed.detections[detection_indices]
    candidate_indices, proposals = selected.candidates.to(adapter.device), None
    if probed.clean.proposals is not None:
        proposals, candidate_indices = (
            [probed.clean.proposals[candidate_indices]] * len(noise),
            torch.arange(len(candidate_indices)),
        )
    noisy_batch = Batch(probed.batch.pixels + noise.to(adapter.device), [probed.letterbox] * len(noise)).to(
        adapter.device
    )
    with torch.enable_grad(), adapter.capture(layers) as feature_maps:
        noisy_batch.pixels.requires_grad_(True)  # frozen weights would otherwise leave no graph
        scores = torch.stack(
            [copy.scores[candidate_indices, selected.labels] for copy in adapter.candidates(noisy_batch, proposals)],
            dim=1,
        )
        cams = []
        for score in scores:
            # Differentiate the logit, since the gradient of a probability near 1 vanishes.
            logit_derivative = 1 / (score.detach().clamp(min=1e-12) * (1 - score.detach()).clamp(min=1e-6))
            gradients = torch.autograd.grad(
                score, [feature_maps[layer] for layer in layers], logit_derivative, retain_graph=True
            )
            cams.append(
                {name: compute_cam(probed.feature_maps[name][0], gradient) for name, gradient in zip(layers, gradients)}
            )
    return cams


def sample_noise(probed: ProbedImage, seed: Sequence[int]) -> Tensor:
    generator = torch.Generator().manual_seed(hash(tuple(seed)))
    return NOISE_STD * torch.randn(NOISE_SAMPLE_COUNT, 3, *probed.batch.size, generator=generator)


def compute_ablation_map(probed: ProbedImage, detection_index: int) -> Tensor:
    """Return a gradient-free map: each patch around the detection is zeroed, and scores 1 minus the remaining IoU."""
    target = probed.detections[[detection_index]]
    heatmap = torch.zeros_like(probed.compute_coverage(probed.valid))
    stride = probed.batch.size[0] / heatmap.shape[0]
    left, top, right, bottom = (probed.letterbox.to_canvas(target).xyxy[0] / stride).tolist()
    spans = [
        torch.linspace(2 * low - high, 2 * high - low, ABLATION_GRID + 1)
        .round()
        .clamp(0, limit)
        .int()
        .unique()
        .tolist()
        for low, high, limit in ((top, bottom, heatmap.shape[0]), (left, right, heatmap.shape[1]))
    ]
    patches = []
    for rows, columns in product(*map(pairwise, spans)):
        patches.append(torch.zeros_like(heatmap, dtype=torch.bool))
        patches[-1][slice(*rows), slice(*columns)] = True
    for patch, candidates in zip(patches, probed.forward_zeroed(patches)):
        detections = probed.postprocess(candidates)
        heatmap[patch] = 1 - max(
            box_iou(target.xyxy, detections.xyxy[detections.labels == target.labels])[0].tolist(), default=0
        )
    return heatmap


def compute_eigen_cam(features: Tensor) -> Tensor:
    """Return the projection of `features` [C, H, W] on their first principal component, in 0..1."""
    positions = features.flatten(1).T.cpu()
    centred = positions - positions.mean(0)
    projection = centred @ torch.linalg.svd(centred, full_matrices=False).Vh[0]
    # The component's sign is arbitrary. Positive skew makes the salient cells the high ones.
    return _normalise_min_max((projection * projection.pow(3).sum().sign()).reshape(features.shape[1:]))


def _normalise_min_max(values: Tensor) -> Tensor:
    return (values - values.min()) / (values.max() - values.min()).clamp(min=1e-30)
