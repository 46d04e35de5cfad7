"""Load Hugging Face models and processors from the Hub or a directory, without running code that comes with them."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.hub import cached_file, resolve_revision

from sfodkit.errors import SfodkitError, format_names, require_package
from sfodkit.runtime.logging import log

CLASS_WEIGHT = re.compile(r"(class_labels_classifier|class_embed(\.\d+)?|enc_score_head)\.weight$")
PEFT_CONFIG_FILE = "adapter_config.json"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# These model types ignore `pixel_mask`, so their boxes are normalised by the padded size, not by the image size.
UNMASKED_MODEL_TYPES = frozenset({"rt_detr", "rt_detr_v2", "d_fine"})
NO_CONVERSION_VARIABLE = "DISABLE_SAFETENSORS_CONVERSION"
CUSTOM_CODE_HINT = "code from a model directory is never run, so load the model yourself and pass it to Adapter.wrap"


class PretrainedSource:
    """A Hub repository or a directory that holds a full model or a PEFT adapter. Only `config` is read eagerly."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._peft: Any = None
        self._weights_name, self._revision = name, None
        with _guard_loading(name):
            if _has_file(name, PEFT_CONFIG_FILE):
                require_package("peft", f"the PEFT adapter {name}")
                from sfodkit.detector.peft_adapters import PeftAdapter

                adapter = PeftAdapter(name)
                # transformers itself injects an adapter that is in the same directory as the full weights.
                if not any(any(Path(name).glob(pattern)) for pattern in ("model*.safetensors", "pytorch_model*.bin")):
                    self._peft = adapter
                    self._weights_name, self._revision = adapter.find_base_model(), adapter.config.revision
                    if _has_file(self._weights_name, PEFT_CONFIG_FILE):
                        raise SfodkitError(f"the base model {self._weights_name} of {name} is itself a PEFT adapter")
            if self._peft and not _has_file(name, "config.json"):
                self.config = _load_config(self._weights_name, self._revision)
            else:
                self.config = _load_config(name, None)

    def load_model(self, model_class: Any) -> Any:
        """Return the model in float32 and evaluation mode, with a PEFT adapter merged. Missing weights are an error."""
        with _guard_loading(self.name):
            peft_shapes = self._peft.read_shapes() if self._peft else {}
            model, report = self._load_weights(model_class)
            if self._fit_id2label(model, report, peft_shapes):
                model, report = self._load_weights(model_class)
            self._check_complete(model, report, peft_shapes)
            return merge_peft_layers(self._peft.inject(model) if self._peft else model).eval()

    def load_processor(self, processor_class: Any) -> Any:
        return load_processor(processor_class, self.name, self._weights_name)

    def _load_weights(self, model_class: Any) -> tuple[Any, dict[str, Any]]:
        return model_class.from_pretrained(
            self._weights_name,
            config=self.config,
            revision=self._revision or "main",
            dtype=torch.float32,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # `_check_complete` rejects the mismatches that remain
            output_loading_info=True,
        )

    def _fit_id2label(self, model: Any, report: dict[str, Any], peft_shapes: Mapping[str, Sequence[int]]) -> bool:
        """Resize `config.id2label` to the stored class head, and return whether it changed.

        transformers gives the head `len(id2label)` classes. That is too few if the ids have gaps and index the stored
        head, and it is the base model's count if a PEFT adapter without a config.json replaces the head.
        """
        state, id2label = model.state_dict(), getattr(self.config, "id2label", None) or {}

        def count_classes(shapes: Mapping[str, Sequence[int]]) -> int | None:
            keys = (key for key in shapes if key in state and CLASS_WEIGHT.search(key))
            return next((len(id2label) + shapes[key][0] - len(state[key]) for key in keys), None)

        peft_count = count_classes(peft_shapes)
        class_count = peft_count or count_classes({key: shape for key, shape, _ in report["mismatched_keys"]})
        if class_count in (None, len(id2label)):
            return False
        if class_count == max(id2label) + 1:
            set_class_names(self.config, get_class_names(self.config, class_count))
        elif peft_count:
            log.warning(f"{self.name} has {peft_count} classes but no id2label for them; name them with --names")
            self.config.num_labels = peft_count
        else:
            return False
        return True

    def _check_complete(self, model: Any, report: dict[str, Any], peft_shapes: Mapping[str, Sequence[int]]) -> None:
        state = model.state_dict(keep_vars=True)
        supplied_ids = {id(state[key]) for key in peft_shapes if key in state}  # a tied tensor has several keys
        problems = dict.fromkeys(report["missing_keys"], "is missing") | {
            key: f"has shape {list(actual)}, expected {list(expected)}"
            for key, actual, expected in report["mismatched_keys"]
            if not (self._peft and "denoising_class_embed" in key)  # used in training only
        }
        messages = [f"{key} {problems[key]}" for key in sorted(problems) if id(state.get(key)) not in supplied_ids]
        if messages:
            raise SfodkitError(f"the weights of {self.name} do not match its config: {format_names(messages, 2)}")


def load_processor(processor_class: Any, name: str, base_name: str | None = None) -> Any:
    """Load the processor of `name`, or else of its Trainer output directory, or else of its PEFT base model."""
    path = Path(name).resolve()
    output_directory = str(path.parent) if path.is_dir() and re.fullmatch(r"checkpoint-\d+", path.name) else None
    with _guard_loading(name):
        for location in filter(None, dict.fromkeys([name, output_directory, base_name])):
            if any(_has_file(location, filename) for filename in PROCESSOR_FILES):
                if location != name:
                    log.info(f"{name} has no image processor; using the one in {location}")
                return processor_class.from_pretrained(location, trust_remote_code=False)
    raise SfodkitError(
        f"{name} has no {PROCESSOR_FILES[0]}, so its input size and normalisation are unknown; save the image "
        "processor that the model was trained with there, with processor.save_pretrained"
    )


def merge_peft_layers(model: Any) -> Any:
    """Return `model` as a plain transformers model. PEFT layers, if it has any, are merged in place."""
    if not hasattr(model, "peft_config"):
        return model
    from sfodkit.detector.peft_adapters import merge_adapter

    return merge_adapter(model)


def get_class_names(config: Any, class_count: int) -> tuple[str, ...]:
    """Return `id2label[index]` for each output of the class head, or `LABEL_<index>` where there is no such id."""
    id2label = {int(index): str(name) for index, name in config.id2label.items()}
    if unused := {index: name for index, name in sorted(id2label.items()) if index not in range(class_count)}:
        log.warning(
            f"The model has the outputs 0 to {class_count - 1}, so it never predicts these entries of id2label: "
            f"{format_names(f'{index} ({name})' for index, name in unused.items())}. If its training labels had "
            "other ids than id2label, pass the class names in output order with --names."
        )
    return tuple(id2label.get(index, f"LABEL_{index}") for index in range(class_count))


def set_class_names(config: Any, names: Sequence[str]) -> None:
    config.id2label = dict(enumerate(names))
    config.label2id = {name: index for index, name in enumerate(names)}


def _load_config(name: str, revision: str | None) -> Any:
    config_dict, _ = transformers.PreTrainedConfig.get_config_dict(name, revision=revision)
    if any(auto_class.startswith("AutoModel") for auto_class in config_dict.get("auto_map", ())):
        raise SfodkitError(f"{name} has custom model code (auto_map in config.json); {CUSTOM_CODE_HINT}")
    if (model_type := config_dict.get("model_type")) and model_type not in transformers.CONFIG_MAPPING:
        raise SfodkitError(f"transformers has no model_type {model_type!r}, which {name} needs; {CUSTOM_CODE_HINT}")
    if config_dict.get("quantization_config"):
        raise SfodkitError(f"{name} is quantised (quantization_config in config.json); expected floating-point weights")
    config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    # Either setting can name a Hub kernel, which transformers would download and run.
    config._attn_implementation = config._experts_implementation = None
    return config


def _has_file(name: str, filename: str) -> bool:
    """Pin the revision first, as `from_pretrained` does, so that the local cache can answer."""
    revision = resolve_revision(name)
    return cached_file(name, filename, revision=revision, _raise_exceptions_for_missing_entries=False) is not None


@contextmanager
def _guard_loading(name: str) -> Iterator[None]:
    """Convert loading errors to `SfodkitError`, and disable safetensors conversion and transformers' load report.

    For a Hub model with only .bin weights, transformers would start a thread that asks a Space to convert them.
    """
    verbosity, previous_value = transformers.logging.get_verbosity(), os.environ.get(NO_CONVERSION_VARIABLE)
    transformers.logging.set_verbosity_error()
    os.environ[NO_CONVERSION_VARIABLE] = "1"
    try:
        yield
    except SfodkitError:
        raise
    except Exception as error:  # corrupt files raise the exception types of safetensors, pickle, torch and peft
        cause = " ".join(str(error).split())[:300]
        raise SfodkitError(
            f"cannot load {name} from a directory or from Hugging Face ({type(error).__name__}: {cause})"
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
        if previous_value is None:
            os.environ.pop(NO_CONVERSION_VARIABLE, None)
        else:
            os.environ[NO_CONVERSION_VARIABLE] = previous_value
