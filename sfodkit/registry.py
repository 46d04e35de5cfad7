"""Registries of methods, loss terms and adapters, and the loading of plugins that extend them."""

import os
import sys
from collections.abc import Callable
from functools import cache
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any
from zlib import crc32

from sfodkit.errors import SfodkitError, build_unknown_name_error

ENTRY_POINT_GROUP = "sfodkit.plugins"
PLUGINS_VARIABLE = "SFODKIT_PLUGINS"  # an environment variable, so that worker processes inherit it


class Registry:
    """Maps names to items of one `kind`. Registering a name again replaces it, so a notebook cell can be rerun."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.items: dict[str, Any] = {}

    def register[Item](self, name: str) -> Callable[[Item], Item]:
        def decorate(item: Item) -> Item:
            self.items[name] = item
            return item

        return decorate

    def names(self) -> list[str]:
        load_plugins()
        return list(self.items)

    def __getitem__(self, name: str) -> Any:
        if name not in self.names():
            raise build_unknown_name_error(self.kind, name, self.items)
        return self.items[name]


METHODS, LOSSES, ADAPTERS = Registry("method"), Registry("loss term"), Registry("architecture")


def register_method[Item](name: str) -> Callable[[Item], Item]:
    """Register a subclass of `sfodkit.methods.Method` as `--method NAME`."""
    return METHODS.register(name)


def register_loss[Item](name: str) -> Callable[[Item], Item]:
    """Register a function as `--losses NAME`. It takes a `LossInputs` and returns a dict of named losses."""
    return LOSSES.register(name)


def register_adapter[Item](arch: str) -> Callable[[Item], Item]:
    """Register an `Adapter` subclass that implements `build` as `--arch ARCH`. `--weights` then loads its files."""
    return ADAPTERS.register(arch.lower())


def load_plugins() -> None:
    """Import the installed plugins and the files in $SFODKIT_PLUGINS, each once."""
    _load_installed()
    for file in filter(None, os.environ.get(PLUGINS_VARIABLE, "").split(os.pathsep)):
        _load_file(Path(file).expanduser().resolve())


@cache
def _load_installed() -> None:
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        entry_point.load()


def _load_file(path: Path) -> None:
    name = f"sfodkit_plugin_{crc32(bytes(path)):x}"
    if name in sys.modules:
        return
    spec = spec_from_file_location(name, path)
    if spec is None or spec.loader is None or not path.is_file():
        raise SfodkitError(f"the plugin {path} is not a Python file")
    sys.modules[name] = module_from_spec(spec)  # pickle and dataclasses look up its classes here
    try:
        spec.loader.exec_module(sys.modules[name])
    except Exception as error:
        del sys.modules[name]
        raise SfodkitError(f"the plugin {path} failed to load: {type(error).__name__}: {error}") from error
