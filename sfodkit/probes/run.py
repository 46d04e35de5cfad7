"""All probes of one model on one dataset."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sfodkit.adapter import Adapter
from sfodkit.config import PROBES, ProbeSettings
from sfodkit.data import Dataset, Sample
from sfodkit.data.io.memory import load_into_memory
from sfodkit.data.io.prefetch import prefetch_map
from sfodkit.engine.batch_size import get_inference_batch_size
from sfodkit.errors import SfodkitError, UnreadableImage
from sfodkit.metrics.evaluation import match_scorable_classes
from sfodkit.probes import activation, cam, paper, suppression, swap
from sfodkit.probes.backgrounds import Backgrounds
from sfodkit.probes.image import ProbedImage
from sfodkit.probes.own_boxes import PSEUDO_LABEL_FORMAT
from sfodkit.probes.plan import count_images_without_masks, find_skipped_probes
from sfodkit.probes.records import Record, Records
from sfodkit.runtime import distributed
from sfodkit.runtime.logging import log, track_progress


class ProbeRun:
    records: Records

    def __init__(self, adapter: Adapter, dataset: Dataset, settings: ProbeSettings, backgrounds: Backgrounds) -> None:
        self.adapter, self.dataset, self.settings, self.backgrounds = adapter, dataset, settings, backgrounds
        self.match = match_scorable_classes(adapter.names, dataset, settings)
        self.skipped = find_skipped_probes(adapter, dataset, settings)
        self._batch_size = get_inference_batch_size(adapter, settings)
        self._prefetched: dict[int, Sample] = {}  # the image that this process measures next

    def load_image(self, index: int) -> ProbedImage:
        sample = self._prefetched.get(index) or self.dataset.samples[index]
        return ProbedImage(self.adapter, sample, self.match, self.settings.conf, self._batch_size)

    def get_image_order(self) -> list[int]:
        """Return the shuffled image indices, so that the objects with a CAM are sampled from the whole dataset."""
        return np.random.default_rng(self.settings.seed).permutation(len(self.dataset)).tolist()

    def measure_images(self, records_directory: Path, description: str) -> None:
        """Measure each image that has no record in `records_directory`, which only the main process accesses."""
        self.records, cam_budget = Records(records_directory, self.dataset, self.match), self.settings.cam_objects
        order, world_size = self.get_image_order(), distributed.get_world_size()
        prefetched_samples = prefetch_map(self._prefetch_sample, order[distributed.get_rank() :: world_size], workers=1)
        for start in track_progress(range(0, len(order), world_size), description):
            self._prefetched = next(prefetched_samples, {})
            cam_budget = self._measure_group(order[start : start + world_size], cam_budget)

    def _prefetch_sample(self, index: int) -> dict[int, Sample]:
        """Prefetch sample `index`. Errors are suppressed: measuring raises them again and informs all processes."""
        with suppress(SfodkitError, OSError):
            return {} if self.records.has_record(index) else {index: load_into_memory(self.dataset.samples[index])}
        return {}

    def _measure_group(self, group: Sequence[int], cam_budget: int) -> int:
        """Measure the images of `group`, one per process, and return what remains of `cam_budget`."""
        missing = distributed.run_on_main_process(
            lambda: [index for index in group if not self.records.has_record(index)]
        )
        new_records = dict(
            zip(
                missing,
                distributed.map_sharded(
                    lambda shard: [self._try_measure_image(index, cam_budget) for index in shard], missing
                ),
            )
        )

        def write_records() -> int:
            remaining = cam_budget
            for index in group:
                record = new_records.get(index)
                if record and len(record.get("cam_hit", ())) > remaining:  # earlier images in the group used the budget
                    record = self._try_measure_image(index, remaining)
                if record:
                    self.records.write(index, record)
                if self.records.has_record(index):
                    remaining -= len(self.records.read(index, "cam_hit").get("cam_hit", ()))
            return remaining

        return distributed.run_on_main_process(write_records)

    def summarise_records(self) -> dict[str, Any]:
        """Return the summary of each probe except association, which spans the domains."""
        stages = self.adapter.facts.layers.stages
        measured = replace(self.dataset, samples=[self.dataset.samples[index] for index in self.records.indices])
        summaries = {
            "swap": lambda: swap.summarise_records(self.records, self.backgrounds, self.settings.trials),
            "suppression": lambda: suppression.summarise_records(self.records),
            "cam": lambda: cam.summarise_records(self.records, stages),
            "activation": lambda: activation.summarise_records(self.records),
        }
        return {
            "data": str(self.dataset.path),
            "images": len(measured),
            "skipped_images": [str(self.dataset.samples[index].image) for index in sorted(self.records.excluded)],
            "objects": sum(
                count for name, count in measured.count_objects().items() if name in self.match.index_by_dataset_name
            ),
            "own_boxes": self.dataset.format == PSEUDO_LABEL_FORMAT,
            "images_with_boxes_as_masks": count_images_without_masks(measured),
            "classes": list(self.match.names),
            "true_positives": len(self.records.read_table("label")["label"]),
            "map50": self.records.compute_map50(),
            **{
                name: {"skipped": self.skipped[name]} if name in self.skipped else summaries[name]()
                for name in PROBES
                if name in summaries
            },
            **({"paper": paper.summarise_records(self.records, stages)} if self.settings.statistics == "paper" else {}),
        }

    def _try_measure_image(self, index: int, cam_budget: int) -> Record | None:
        try:
            return self._measure_image(index, cam_budget)
        except UnreadableImage as error:
            log.warning(f"Skipped: {error}")
            return None

    def _measure_image(self, index: int, cam_budget: int) -> Record:
        probed, seed = self.load_image(index), (self.settings.seed, index)
        matched_objects = probed.ground_truth[probed.hits.objects]
        record = {
            "clean": probed.get_scoring_detections(probed.clean),
            "label": matched_objects.labels.numpy(),
            "area": matched_objects.sizes.prod(1).numpy(),
            "iou": probed.classify_outcomes(probed.clean)[1].numpy(),
        }
        if "swap" not in self.skipped:
            record |= swap.measure_image(probed, self.backgrounds, index, self.settings.trials)
        if "suppression" not in self.skipped:
            record |= suppression.measure_image(probed, seed)
        if "cam" not in self.skipped:
            record |= cam.measure_image(probed, self.settings.cam_conf, cam_budget, seed)
        if "activation" not in self.skipped:
            record |= activation.measure_image(probed)
        return record


def exclude_unmeasured_images(runs: Sequence[ProbeRun]) -> None:
    """Restrict the runs of several models on one dataset to the images that all of them measured."""
    dataset = runs[0].dataset
    excluded = frozenset(
        index for index in range(len(dataset)) if not all(run.records.has_record(index) for run in runs)
    )
    if len(excluded) == len(dataset):
        raise SfodkitError(f"none of the {len(dataset)} images of {dataset.path} could be read")
    for run in runs:
        run.records = replace(run.records, excluded=excluded)
