"""Probing one or two models on one or two domains."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Unpack

import torch

from sfodkit.adapter import Adapter, as_adapter
from sfodkit.api.options import ProbeOptions, document_options
from sfodkit.config import ProbeSettings
from sfodkit.data import Data, Dataset, list_images, open_dataset
from sfodkit.data.dataset import subsample_evenly
from sfodkit.data.sources import locate_dataset
from sfodkit.engine.batch_size import get_inference_batch_size
from sfodkit.errors import NoLabels, SfodkitError, format_names
from sfodkit.metrics.evaluation import merge_class_matches
from sfodkit.metrics.input_size import align_input_sizes
from sfodkit.metrics.scores import format_model_name
from sfodkit.probes import activation, association, paper
from sfodkit.probes.backgrounds import Backgrounds
from sfodkit.probes.gallery import build_gallery
from sfodkit.probes.own_boxes import DEFAULT_IMAGE_COUNT, build_pseudo_labelled_dataset
from sfodkit.probes.run import ProbeRun, exclude_unmeasured_images
from sfodkit.probes.tables import write_tables
from sfodkit.report.findings import build_overview, format_findings
from sfodkit.report.probe import write_probe_page
from sfodkit.runs.digests import hash_dataset, hash_image_contents, hash_masks, hash_model
from sfodkit.runs.directory import PROBE_FORMAT, ResumeInfo, open_run_directory
from sfodkit.runs.recipe import find_recipe
from sfodkit.runtime import distributed
from sfodkit.runtime.device import explain_out_of_memory, select_device
from sfodkit.runtime.files import PathLike, write_json
from sfodkit.runtime.launcher import launch_distributed
from sfodkit.runtime.logging import log

# These settings do not affect the records, so a resumed probe may change them.
MUTABLE_SETTINGS = ("batch", "device", "embedding", "statistics")


@dataclass(frozen=True)
class ProbeResult:
    """What `probe` returns.

    Attributes:
        results: The content of results.json.
        folder: The output directory, with report.html and the tables.
    """

    results: dict[str, Any] = field(repr=False)
    folder: Path

    def __str__(self) -> str:
        return "\n".join([*self.results["answer"], f"Report: {self.folder / 'report.html'}"])


@document_options(ProbeSettings)
@launch_distributed
@explain_out_of_memory()
def probe(
    model: Any,
    data: Data | None = None,
    tgt: Data | None = None,
    *,
    compare: Any = None,
    out: PathLike | None = None,
    resume: bool = False,
    datasets: PathLike | None = None,
    recipe: PathLike | None = None,
    **options: Unpack[ProbeOptions],
) -> ProbeResult:
    """Measure a detector's context bias (its reliance on backgrounds) in fp32, and write a report.

    Args:
        model: An adapter, a model that `Adapter.wrap` takes, or the path of a checkpoint. It is not modified.
        data: A labelled dataset, ideally with instance and background masks. Its val split is used. Images or
            video without labels are probed against the model's high-confidence detections.
        tgt: A second domain.
        compare: A second detector, such as the adapted one, to report beside the first.
        out: The output directory; by default the first unused of runs/probe, runs/probe2, ...
        resume: Resume the interrupted probe in `out`, or else the latest in runs/.
        datasets: The directory in which named datasets are looked up.
        recipe: The name of a built-in recipe, or a YAML file of settings. Its `src` is the default `data`.
    """
    recipe_config = find_recipe(recipe)
    settings = ProbeSettings.from_layers(recipe_config.settings("probe"), options)
    data, tgt = recipe_config.source(data), recipe_config.target(tgt)
    if data is None:
        raise SfodkitError("expected a dataset or images as --data, or a --recipe")
    resume_info = ResumeInfo.find("probe", out, resume)
    if settings.embedding == "umap" and not find_spec("umap"):
        raise SfodkitError("--embedding umap needs the umap-learn package, which the extra 'umap' installs")
    device, backgrounds = select_device(settings.device), Backgrounds(settings.backgrounds, settings.seed)
    domain_data = {"source": data} if tgt is None else {"source": data, "target": tgt}
    models = {"model": model} if compare is None else {"before": model, "after": compare}
    adapters = {name: as_adapter(value, settings) for name, value in models.items()}
    first_adapter = next(iter(adapters.values()))
    domains = {
        name: _open_domain(value, first_adapter, device, settings, datasets) for name, value in domain_data.items()
    }
    comparison = None
    if compare is not None:
        comparison = {
            "before": format_model_name(model, adapters["before"], "model"),
            "after": format_model_name(compare, adapters["after"], "compare"),
            "imgsz": align_input_sizes(list(adapters.values()), domains["source"].samples),
        }
    config = {
        "format": PROBE_FORMAT,
        **{f"{name} weights": hash_model(adapter) for name, adapter in adapters.items()},
        **{f"{name} data": hash_dataset(dataset) for name, dataset in domains.items()},
        **{
            f"{name} images content": hash_image_contents(sample.image for sample in dataset.samples)
            for name, dataset in domains.items()
        },
        **{f"{name} masks content": hash_masks(dataset) for name, dataset in domains.items()},
        "backgrounds content": hash_image_contents(backgrounds.images),
        **settings.model_dump(mode="json"),
    }
    adapters = {name: adapter.for_inference(device) for name, adapter in adapters.items()}
    runs = {
        name: {domain: ProbeRun(adapter, dataset, settings, backgrounds) for domain, dataset in domains.items()}
        for name, adapter in adapters.items()
    }
    for before, after in zip(runs["before"].values(), runs["after"].values()) if comparison else ():
        before.match, after.match = merge_class_matches(before.match, after.match)

    with open_run_directory("probe", resume_info, config, MUTABLE_SETTINGS) as output_directory:
        log.info(f"Probing on {device}, into {output_directory}; to resume, add --resume --out {output_directory}")
        for name, model_runs in runs.items():
            for domain, run in model_runs.items():
                run.measure_images(output_directory / "records" / f"{name}-{domain}", f"Probing {name} on {domain}")
        return distributed.run_on_main_process(
            lambda: _write_results(output_directory, runs, settings, config, comparison)
        )


def _open_domain(
    data: Data, adapter: Adapter, device: torch.device, settings: ProbeSettings, datasets: PathLike | None
) -> Dataset:
    """Open `data` as a labelled dataset, or pseudo-label it with `adapter` if it has no labels."""
    try:
        return open_dataset(data, "val", datasets).subsample_evenly(settings.images)
    except NoLabels:
        images = subsample_evenly(list_images(data, "val", datasets), settings.images or DEFAULT_IMAGE_COUNT)
        inference_model = adapter.for_inference(device)
        path = locate_dataset(data, datasets).path if isinstance(data, str | os.PathLike) else images[0].path.parent
        return build_pseudo_labelled_dataset(
            inference_model, images, path, get_inference_batch_size(inference_model, settings)
        )


def _write_results(
    output_directory: Path,
    runs: Mapping[str, Mapping[str, ProbeRun]],
    settings: ProbeSettings,
    config: Mapping[str, Any],
    comparison: Mapping[str, Any] | None,
) -> ProbeResult:
    """Summarise the records of `runs`, and write results.json, the tables and report.html."""
    for domain_runs in zip(*(model_runs.values() for model_runs in runs.values())):
        exclude_unmeasured_images(domain_runs)
    results: dict[str, Any] = {
        "models": {name: _summarise_model(model_runs, settings) for name, model_runs in runs.items()}
    }
    if comparison:
        results["comparison"] = comparison
        domains = runs["after"]
        changes = (
            (domain, activation.compute_change(*(model_runs[domain].records for model_runs in runs.values())))
            for domain in domains
        )
        results["changes"] = [{"domain": domain} | change for domain, change in changes if change]
    results = {
        "format": PROBE_FORMAT,
        "answer": [*format_findings(results), *_describe_skipped_images(results)],
        "overview": build_overview(results),
        **results,
    }
    write_json(output_directory / "results.json", results)
    write_tables(output_directory, results)
    galleries = {
        (name, domain): {example.name: example.panels for example in build_gallery(run)}
        for name, model_runs in runs.items()
        for domain, run in model_runs.items()
    }
    write_probe_page(output_directory / "report.html", results, config, galleries)
    return ProbeResult(results, output_directory)


def _describe_skipped_images(results: Mapping[str, Any]) -> list[str]:
    domains = next(iter(results["models"].values()))["domains"]
    names = [name for summary in domains.values() for name in summary["skipped_images"]]
    return (
        [f"Skipped {len(names)} unreadable image(s), which no result includes: {format_names(names, 3)}"]
        if names
        else []
    )


def _summarise_model(runs: Mapping[str, ProbeRun], settings: ProbeSettings) -> dict[str, Any]:
    adapter = runs["source"].adapter
    records_by_domain = {domain: run.records for domain, run in runs.items() if "association" not in run.skipped}
    if records_by_domain:
        layers = adapter.facts.layers.stages
        association_summary = association.summarise_records(records_by_domain, layers)
        association_summary["embedding"] = association.embed_features(
            records_by_domain, len(layers) - 1, settings.embedding
        )
        if settings.statistics == "paper" and len(records_by_domain) == 2:
            association_summary |= paper.compare_domains(records_by_domain, layers)
    else:
        association_summary = {"skipped": runs["source"].skipped["association"]}
    domains = {domain: run.summarise_records() for domain, run in runs.items()}
    return {"arch": adapter.facts.arch, "domains": domains, "association": association_summary}
