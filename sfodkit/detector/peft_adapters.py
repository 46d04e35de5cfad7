"""Read PEFT adapters, such as LoRA, and merge them into their base models."""

from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from sfodkit.errors import SfodkitError


class PeftAdapter:
    """A Hub repository or a directory with an adapter_config.json."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.config: Any = peft.PeftConfig.from_pretrained(name)
        if getattr(self.config, "megatron_config", None):  # peft would import the module that the file names
            raise SfodkitError(f"the PEFT adapter {name} sets megatron_config, which is not supported")
        if self.config.is_prompt_learning or isinstance(self.config, peft.XLoraConfig):
            raise SfodkitError(f"the PEFT adapter {name} has a {type(self.config).__name__}, which cannot be merged")

    def find_base_model(self) -> str:
        """Resolve `base_model_name_or_path` against the working directory, the adapter's parent, and then the Hub."""
        base_name = self.config.base_model_name_or_path or ""
        directories = (Path(base_name), Path(self.name).resolve().parent / base_name) if base_name else ()
        location = next((str(path) for path in directories if (path / "config.json").is_file()), None)
        if location is None and len(Path(base_name).parts) == 2 and not base_name.startswith((".", "/")):
            location = base_name
        if location is None:
            raise SfodkitError(
                f"the base model {base_name!r} of the PEFT adapter {self.name} was not found; "
                "set base_model_name_or_path in adapter_config.json to the directory or Hub name of a full model"
            )
        return location

    def read_shapes(self) -> dict[str, torch.Size]:
        """Return the shape of each stored tensor. Those of `modules_to_save` have the base model's keys."""
        weights = peft.load_peft_weights(self.name, device="cpu")
        return {key.removeprefix("base_model.model."): tensor.shape for key, tensor in weights.items()}

    def inject(self, base_model: Any) -> Any:
        return peft.PeftModel.from_pretrained(
            base_model, self.name, config=self.config, torch_device="cpu", strict_adapter_check="error"
        )


def merge_adapter(model: Any) -> Any:
    """Merge the active adapter in place, and return the transformers model."""
    if isinstance(model, peft.PeftModel):
        model = model.merge_and_unload(safe_merge=True)
    else:  # transformers' `load_adapter` and `add_adapter` inject layers without a wrapper that could merge them
        _merge_children(model)
        del model.peft_config
        model._weight_conversions = None  # `save_pretrained` would apply the adapter's key renaming to every weight
    model._hf_peft_config_loaded = False  # otherwise `save_pretrained` writes only adapter weights
    return model


def _merge_children(parent: nn.Module) -> None:
    child: Any
    for name, child in list(parent._modules.items()):
        if hasattr(child, "unload_and_optionally_merge_module"):
            child = child.unload_and_optionally_merge_module(merge=True, safe_merge=True, adapter_names=None)
        elif isinstance(child, BaseTunerLayer):
            child.merge(safe_merge=True)
            child = child.get_base_layer()
        if child is not None:
            setattr(parent, name, child)
            _merge_children(child)
