"""Settings of an adaptation run and of its source model, merged from recipe, resumed run and user options."""

from collections.abc import Mapping
from typing import Any

from sfodkit.config import AdaptSettings, TrainSettings
from sfodkit.errors import SfodkitError
from sfodkit.methods import Method
from sfodkit.methods.published import PUBLISHED_METHODS
from sfodkit.registry import METHODS
from sfodkit.runs.directory import ResumeInfo
from sfodkit.runs.recipe import Recipe

ADAPTATION_ONLY_OPTIONS = ("lr", "val_every")


def resolve_settings_and_method(
    recipe: Recipe, resume_info: ResumeInfo, user_options: Mapping[str, Any]
) -> tuple[AdaptSettings, type[Method]]:
    """Return the merged settings and the class of their method.

    If `recipe` has the stage `published` and the method has a published form, that stage replaces the stage `adapt`.
    """
    stored_settings = resume_info.settings(AdaptSettings)
    stage = "published" if "published" in recipe.stages else "adapt"
    defaults = {"as_published": stage == "published" and not resume_info.config}
    settings = AdaptSettings.from_layers(defaults, stored_settings, recipe.settings("adapt"), user_options)
    if not settings.as_published or settings.method not in PUBLISHED_METHODS:
        return settings.model_copy(update={"as_published": False}), METHODS[settings.method]
    method_class, method_settings = (
        PUBLISHED_METHODS[settings.method],
        {"method": settings.method, "as_published": True},
    )
    layers = recipe.settings(stage), method_class.published_settings, recipe.stages.get(stage, {})
    return AdaptSettings.from_layers(*layers, method_settings, stored_settings, user_options), method_class


def resolve_few_shot_class(method_class: type[Method], settings: AdaptSettings) -> type[Method]:
    """Return the variant of `method_class` for `--labelled`, or raise `SfodkitError` if it has none."""
    if few_shot_class := method_class.get_few_shot_class():
        return few_shot_class
    raise SfodkitError(f"--labelled needs the default method; {settings.method} uses no labels")


def resolve_source_settings(recipe: Recipe, user_options: Mapping[str, Any], settings: AdaptSettings) -> TrainSettings:
    """Return the settings of source training, which inherits the applicable `user_options` and the image scale."""
    shared_names = user_options.keys() & (TrainSettings.model_fields.keys() - ADAPTATION_ONLY_OPTIONS)
    overrides = {"steps": settings.src_steps, "epochs": settings.src_epochs, "short_side": settings.short_side}
    return TrainSettings.from_layers(
        recipe.settings("train"), {name: user_options[name] for name in shared_names}, overrides
    )
