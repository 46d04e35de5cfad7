"""Recipes: the datasets, classes, protocol, image size and schedules of a benchmark."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sfodkit import adapters
from sfodkit.data.formats.parsing import read_yaml
from sfodkit.data.sources import split_options
from sfodkit.errors import SfodkitError, build_unknown_name_error
from sfodkit.runtime.files import PathLike
from sfodkit.runtime.logging import log

SHARED_KEYS = ("classes", "class_map", "protocol", "imgsz")
STAGES = ("train", "adapt", "published", "probe")


@dataclass(frozen=True)
class Recipe:
    src: str | None = None
    tgt: str | None = None
    shared: dict[str, Any] = field(default_factory=dict)
    stages: dict[str, dict[str, Any]] = field(default_factory=dict)

    def settings(self, stage: str) -> dict[str, Any]:
        """Return the settings of `stage`. In adaptation stages, the shared `classes` become `val_classes`."""
        renamed = {"classes": "val_classes"} if stage in ("adapt", "published") else {}
        shared = {name: value for name, value in self.shared.items() if (name, stage) != ("protocol", "probe")}
        return {renamed.get(name, name): value for name, value in shared.items()} | self.stages.get(stage, {})

    def source(self, data: Any) -> Any:
        return _merge_options(data, self.src)

    def target(self, data: Any) -> Any:
        return _merge_options(data, self.tgt)


def list_builtin_recipes() -> dict[str, Path]:
    """Return the built-in recipes' paths by name.

    They are located relative to the adapters package, because a clone without symlinks cannot import `sfodkit.recipes`.
    """
    directory = Path(adapters.__file__).resolve().parents[1] / "recipes"
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def find_recipe(name: PathLike | None, src: Any = None, tgt: Any = None) -> Recipe:
    """Return the recipe `name`, else the built-in one that matches `src` and `tgt`, else an empty recipe."""
    if name is not None:
        path = Path(name) if Path(name).is_file() else list_builtin_recipes().get(str(name))
        if path is None:
            raise build_unknown_name_error("recipe", str(name), list_builtin_recipes())
        return _read_recipe(path)
    for recipe_name, path in list_builtin_recipes().items() if src is not None else ():
        recipe = _read_recipe(path)
        if "probe" not in recipe.stages and _is_same_dataset(src, recipe.src) and _is_same_dataset(tgt, recipe.tgt):
            log.info(f"Using the recipe {recipe_name}")
            return recipe
    return Recipe()


def _read_recipe(path: Path) -> Recipe:
    content = read_yaml(path)
    for key, value in content.items():
        if key not in (valid_keys := ("src", "tgt", *SHARED_KEYS, *STAGES)):
            raise SfodkitError(f"{path}: {build_unknown_name_error('key', key, valid_keys)}")
        if key not in SHARED_KEYS and not isinstance(value, dict if key in STAGES else str):
            raise SfodkitError(f"{path}: {key} must be {'a mapping of settings' if key in STAGES else 'one dataset'}")
    shared, stages = ({key: content[key] for key in keys if key in content} for keys in (SHARED_KEYS, STAGES))
    return Recipe(content.get("src"), content.get("tgt"), shared, stages)


def _is_same_dataset(data: Any, recipe_data: str | None) -> bool:
    if recipe_data is None or not isinstance(data, str | Path):
        return False
    return Path(split_options(data)[0]).name == Path(split_options(recipe_data)[0]).name


def _merge_options(data: Any, recipe_data: str | None) -> Any:
    """Return `data` with the options of `recipe_data` as defaults, or `recipe_data` if `data` is None."""
    if recipe_data is None or not _is_same_dataset(data, recipe_data):
        return recipe_data if data is None else data
    name, user_options = split_options(data)
    options = ",".join(f"{key}={value}" for key, value in (split_options(recipe_data)[1] | user_options).items())
    return f"{name}:{options}" if options else name
