"""Export of CLEAN's priors as mask files, which can be inspected, corrected and passed back to `adapt`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from sfodkit.adapter import Adapter, as_adapter
from sfodkit.api.no_effect import check_unused_options, list_unused_prior_options
from sfodkit.api.options import PriorOptions, document_options
from sfodkit.config import PriorSettings
from sfodkit.data import ImageRef, Images, list_images
from sfodkit.data.cache import ImageCache
from sfodkit.data.formats.mask_directory import get_mask_paths
from sfodkit.data.io.images import check_some_readable, write_image
from sfodkit.errors import UnreadableImage
from sfodkit.labelling import Ensemble, Labeller
from sfodkit.labelling.ensemble import build_members
from sfodkit.methods.mean_teacher import MeanTeacher
from sfodkit.priors import Priors, build_box_prior
from sfodkit.report.drawing import draw_mask
from sfodkit.runs.directory import check_output_directory, create_output_directory
from sfodkit.runtime.device import explain_out_of_memory, select_device
from sfodkit.runtime.files import PathLike
from sfodkit.runtime.logging import track_progress
from sfodkit.structures import Mask


@document_options(PriorSettings)
@explain_out_of_memory()
def write_priors(
    model: Any,
    tgt: Images,
    *,
    out: PathLike | None = None,
    datasets: PathLike | None = None,
    **options: Unpack[PriorOptions],
) -> Path:
    """Write each image's prior to masks/ and an overlay of it to overlays/, and return the output directory.

    Args:
        model: An adapter, a model that `Adapter.wrap` takes, or the path of a checkpoint.
        tgt: A directory, text list, video or dataset, or a list of paths.
        out: The output directory; by default the first unused of runs/priors, runs/priors2, ...
        datasets: The directory in which named datasets are looked up.
    """
    settings = PriorSettings.from_layers(options)
    check_unused_options(options, list_unused_prior_options(settings.prior))
    check_output_directory(out)
    images = list_images(tgt, "train", datasets)
    check_some_readable(images)
    source = as_adapter(model, settings).copy(select_device(settings.device))
    image_cache, mask_paths = ImageCache(source.facts.input), get_mask_paths(images)
    compute_prior = Priors(source, images, settings).compute_mask or _build_box_prior_function(
        source, image_cache, settings
    )
    with create_output_directory(out, "priors") as output_directory:
        for decoded in image_cache.iter_readable(track_progress(mask_paths, "Computing priors")):
            try:
                mask, pixels = compute_prior(decoded.source), decoded.source.read()
            except UnreadableImage as error:
                image_cache.skip(decoded.source, error)
                continue
            mask_path = mask_paths[decoded.source]
            write_image(output_directory / "masks" / mask_path, mask.astype(np.uint8) * 255)
            write_image(output_directory / "overlays" / mask_path.with_suffix(".jpg"), draw_mask(pixels, mask))
    return output_directory


def _build_box_prior_function(
    source: Adapter, image_cache: ImageCache, settings: PriorSettings
) -> Callable[[ImageRef], Mask]:
    """Return a function that computes an image's prior from the pseudo-labels of `source`."""
    threshold = source.facts.score_scale.default_threshold
    ensemble = Ensemble(build_members(source, MeanTeacher.views))
    labeller = Labeller(image_cache, source.device, settings.batch, settings.precision)

    def compute_prior(image: ImageRef) -> Mask:
        if not (items := labeller(ensemble, [image])):
            raise UnreadableImage(f"{image} became unreadable")
        (item,) = items
        return build_box_prior(item.boxes[item.boxes.scores >= threshold], item.size)

    return compute_prior
