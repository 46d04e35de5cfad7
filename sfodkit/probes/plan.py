"""Selection of the probes that a model and a dataset support."""

from sfodkit.adapter import Adapter
from sfodkit.config import PROBES, ProbeSettings
from sfodkit.data import Dataset
from sfodkit.errors import SfodkitError

DEPENDENCIES = {"association": ("suppression", "cam")}
CAM_DISABLED_REASON = (
    "CAM is off by default for this family, whose detections come from NMS and have no gradient; "
    "--cam differentiates each detection's pre-NMS score"
)
UNTRACEABLE_REASON = "this detector chooses its queries anew in each pass, so CAM cannot follow a detection"


def count_images_without_masks(dataset: Dataset) -> int:
    """Return the number of images that have objects but no instance masks."""
    return sum(1 for sample in dataset.samples if sample.objects and not sample.instances)


def find_skipped_probes(adapter: Adapter, dataset: Dataset, settings: ProbeSettings) -> dict[str, str]:
    """Return the reason for each probe that will not run. Raise if one in `settings.probes` is unsupported."""
    unsupported = {}
    if not any(sample.backgrounds for sample in dataset.samples):
        unsupported["suppression"] = unsupported["association"] = "the dataset has no masks of background classes"
    if count_images_without_masks(dataset) == sum(1 for sample in dataset.samples if sample.objects):
        unsupported["cam"] = unsupported["association"] = "the dataset has no instance masks"
    if adapter.facts.untraceable:
        unsupported["cam"] = unsupported["association"] = UNTRACEABLE_REASON
    for name in settings.probes or ():
        if name in unsupported:
            supported = ", ".join(other for other in PROBES if other not in unsupported)
            raise SfodkitError(
                f"{name} cannot run on {dataset.path}: {unsupported[name]}; supported probes: {supported}"
            )
    if settings.probes:
        required = {dependency for name in settings.probes for dependency in (name, *DEPENDENCIES.get(name, ()))}
        return {name: "not asked for" for name in PROBES if name not in required}
    if not (adapter.facts.cam_by_default if settings.cam is None else settings.cam):
        return (
            dict.fromkeys(("cam", "association"), CAM_DISABLED_REASON if settings.cam is None else "not asked for")
            | unsupported
        )
    return unsupported
