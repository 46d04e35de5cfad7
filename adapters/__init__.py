"""The registry of built-in detector families. Each family and its library are imported on first use."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from sfodkit.errors import SfodkitError, build_unknown_name_error, require_package
from sfodkit.registry import ADAPTERS
from sfodkit.runtime.files import PathLike
from sfodkit.runtime.logging import log

if TYPE_CHECKING:
    from sfodkit.adapter import Adapter
    from sfodkit.adapters.checkpoints import Checkpoint


@dataclass(frozen=True)
class Family:
    """What selects a family's module without importing it."""

    libraries: tuple[str, ...] = ()  # the top-level packages that define the model classes it wraps
    architectures: tuple[str, ...] = ()  # the names that its `create(arch, class_count, pretrained)` takes
    weight_prefix: str | None = None  # identifies the state dicts that its `load(checkpoint, arch)` takes


# Keyed by module name. A state dict belongs to the first family whose `weight_prefix` it has.
FAMILIES = {
    "faster_rcnn": Family(
        libraries=("torchvision",),
        architectures=(
            *("frcnn-r18", "frcnn-r50", "frcnn-r50-v2", "frcnn-vgg16", "frcnn-vgg16-bn", "frcnn-vgg16-bn-s32"),
            *("frcnn-r50-c4", "frcnn-vitdet", "frcnn-effb0", "frcnn-mobilenet"),
        ),
        weight_prefix="rpn.head.",
    ),
    "detectron2": Family(architectures=("detectron2-r50",), weight_prefix="proposal_generator."),
    "efficientdet": Family(libraries=("effdet",), architectures=("effdet-d0",), weight_prefix="class_net."),
    "torchvision_dense": Family(
        libraries=("torchvision",),
        architectures=("retinanet-r18", "retinanet-r50", "retinanet-r50-v2", "fcos-r18", "fcos-r50"),
        weight_prefix="head.classification_head.cls_logits.",
    ),
    "yolo": Family(
        libraries=("ultralytics",),
        architectures=tuple(f"yolo{version}{size}" for version in ("26", "12", "11", "v10", "v8") for size in "nsmlx"),
        weight_prefix="model.0.conv.",
    ),
    "rt_detr": Family(libraries=("ultralytics",)),
    "hugging_face": Family(libraries=("transformers", "peft")),
}
ARCHITECTURES = {arch: name for name, family in FAMILIES.items() for arch in family.architectures}
_ALIASES = {name.removesuffix("n"): name for name in ARCHITECTURES if re.fullmatch(r"yolo.*n", name)}
_HUB_NAME = re.compile(r"[\w-][\w.-]*/[\w.-]+(?<!\.pt)(?<!\.pth)(?<!\.pkl)(?<!\.ckpt)(?<!\.safetensors)(?<!\.onnx)")


def resolve_architecture(arch: str) -> str:
    """Return the registered name for `arch`, which may be an alias or have another case."""
    arch = _ALIASES.get(arch.lower(), arch.lower())
    if arch not in (known_names := [*ARCHITECTURES, *ADAPTERS.names()]):
        raise build_unknown_name_error("architecture", arch, [*known_names, *_ALIASES])
    return arch


def import_families_for_model(model: Any) -> None:
    """Import the families whose library defines a base class of `model`, so that `Adapter.wrap` finds them."""
    for ancestor in type(model).__mro__:
        for name, family in FAMILIES.items():
            if ancestor.__module__.partition(".")[0] in family.libraries:
                _import_family(name)


def create(arch: str, class_count: int, pretrained: bool) -> "Adapter":
    """Create an untrained `arch` with `class_count` classes. See `Adapter.create`."""
    arch = resolve_architecture(arch)
    if arch in ADAPTERS.names():
        return ADAPTERS[arch].build(arch, class_count)
    return _import_family(ARCHITECTURES[arch]).create(arch, class_count, pretrained)


def load(path: PathLike, arch: str | None, names: Sequence[str] | None, config: PathLike | None = None) -> "Adapter":
    """Load `path` with the family that its content identifies. See `Adapter.load`."""
    from sfodkit.adapters import checkpoints

    path, arch = Path(path).expanduser(), resolve_architecture(arch) if arch else None
    is_model_directory = any((path / filename).is_file() for filename in ("config.json", "adapter_config.json"))
    if is_model_directory or (_HUB_NAME.fullmatch(path.as_posix()) and not path.parent.exists()):
        require_package("transformers", path)
        return _import_family("hugging_face").load_pretrained(path.as_posix())
    if not path.is_file():
        not_found_message = f"weights file not found: {path}{_format_download_hint(path)}"
        raise SfodkitError(f"{path} is a directory, not a weights file" if path.is_dir() else not_found_message)
    if checkpoints.is_ultralytics_pickle(path):
        adapter = _import_family("_ultralytics.loading").load_pickled_model(path)
    else:
        checkpoint = replace(checkpoints.read(path), config=Path(config).expanduser() if config else None)
        adapter = _restore_adapter(checkpoint, arch, names).configure(checkpoint.header.get("names"))
        adapter.training_record = checkpoint.header.get("training_record", "")
    if config and adapter.facts.arch != "detectron2-r50":
        raise SfodkitError(f"--weights-config is for Detectron2 weights, and {path} holds a {adapter.facts.arch}")
    if arch and arch != adapter.facts.arch:
        raise SfodkitError(f"{path} holds a {adapter.facts.arch}, not a {arch}")
    return adapter


def _format_download_hint(path: Path) -> str:
    if not re.fullmatch(r"(yolo(v?\d+)[a-z]{1,2}|rtdetr-[lx])(-seg|-pose)?\.pt", str(path)):
        return ""
    return f"""; fetch it from Ultralytics with: python -c "from ultralytics import YOLO; YOLO('{path}')" """.strip()


def _restore_adapter(checkpoint: "Checkpoint", arch: str | None, names: Sequence[str] | None) -> "Adapter":
    declared_arch = str(checkpoint.header.get("arch") or arch or "").lower()
    if declared_arch in ADAPTERS.names():
        if not (names := checkpoint.header.get("names") or names):
            raise SfodkitError(f"{checkpoint.path} is a bare state dict; name its classes with --names")
        adapter = ADAPTERS[declared_arch].build(declared_arch, len(names))
        checkpoint.load_into(adapter.model, declared_arch)
        return adapter.configure(imgsz=checkpoint.header.get("imgsz"))
    prefixes = ((name, family.weight_prefix) for name, family in FAMILIES.items())
    family = next((name for name, prefix in prefixes if prefix and checkpoint.has_prefix(prefix)), None)
    if family is None:
        hint = "if they belong to your own module, build it in Python and pass it to Adapter.wrap"
        if checkpoint.header:
            hint = f"give the file that registers '{declared_arch}' with --plugin"
        raise SfodkitError(f"{checkpoint.path} holds no weights of a supported detector; {hint}")
    if arch and ARCHITECTURES.get(arch) != family:
        raise SfodkitError(f"{checkpoint.path} does not fit {arch}: it holds {family} weights")
    adapter = _import_family(family).load(checkpoint, arch)
    if not checkpoint.header and family != "detectron2":
        size = max(adapter.facts.input.bounds)
        log.info(
            f"{checkpoint.path} has only weights, so it gets {adapter.facts.arch}'s default size ({size}) and settings"
        )
    return adapter


def _import_family(name: str) -> ModuleType:
    return import_module(f"sfodkit.adapters.{name}")
