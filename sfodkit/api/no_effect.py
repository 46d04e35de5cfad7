"""Rejection of options that would have no effect, since a user who passes an option expects one."""

from collections.abc import Iterator, Mapping
from typing import Any

from sfodkit.config import AdaptSettings
from sfodkit.errors import SfodkitError
from sfodkit.inputs import InputRule
from sfodkit.methods import Method
from sfodkit.methods.published import PUBLISHED_METHODS

type UnusedOptions = Iterator[tuple[str, str]]  # space-separated option names, and the reason why they are unused


def check_unused_options(user_options: Mapping[str, Any], unused_options: UnusedOptions) -> None:
    """Raise `SfodkitError` if `user_options` sets one of `unused_options`.

    Recipes and resumed runs are not checked, because they store settings for every case.
    """
    for names, reason in unused_options:
        for name in names.split():
            if user_options.get(name) is not None:
                raise SfodkitError(f"--{name.replace('_', '-')} would have no effect {reason}")


def list_unused_adapt_options(
    settings: AdaptSettings, method_class: type[Method], has_weights: bool, has_val: bool, has_labels: bool
) -> UnusedOptions:
    if not has_val:
        yield "val_classes protocol val_every", "without --val"
        if has_weights and not (settings.assistant or settings.classes or has_labels):
            yield "class_map", "without --val, --labelled, --assistant or --classes"
    if has_weights:
        yield "src_steps src_epochs pretrained", "with --weights, since no source model is trained"
    if not method_class.steps:
        reason = f"with {settings.method}, which does not train"
        if has_weights:  # otherwise these apply to source training
            yield "steps epochs lr accumulate crop augment compile logger", reason
        yield "val_every rounds threshold ema assistant losses prior", reason
    if settings.as_published:
        yield "crop rounds assistant", "with --as-published, whose teacher labels each batch of whole images"
    elif settings.method not in PUBLISHED_METHODS:
        yield "as_published", f"with {settings.method}"
    clean, paerl = method_class.switches(settings)
    if not clean and settings.prior != "boxes":
        yield "prior", "while CLEAN is off; add --clean"
    if not (clean or paerl):
        yield "loss_weights", "while CLEAN and PAERL are off; add --clean or --paerl"
    yield from list_unused_prior_options(settings.prior)
    if settings.keep_candidates and not method_class.has_candidates():
        yield "keep_candidates", f"with {settings.method}, which has no candidates"


def list_unused_prior_options(prior: str) -> UnusedOptions:
    if prior != "grounded-sam":
        yield "prior_detector prior_segmenter", "without --prior grounded-sam"


def list_unused_train_options(has_weights: bool, has_val: bool) -> UnusedOptions:
    if has_weights:
        yield "pretrained", "with --weights"
    else:
        yield "weights_config", "without --weights"
    if not has_val:
        yield "protocol val_every", "without --val"


def list_unused_size_options(input_rule: InputRule, short_side: int | None) -> UnusedOptions:
    if not input_rule.takes_short_side:
        yield "short_side", "on this detector, whose library scales images by their longer side; use --imgsz"
    elif short_side:
        yield "imgsz", "with --short-side"


def list_unused_val_options(has_weights: bool) -> UnusedOptions:
    if not has_weights:
        yield "arch imgsz weights_config precision", "with --predictions, since no model is run"
