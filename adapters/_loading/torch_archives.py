"""Convert `torch.save` files to the only form that `torch.load(weights_only=True)` reads: zip with pickle protocol 2.

The conversion imports and calls nothing that a file names. It unpickles into placeholders and pickles those again, so
torch's restricted unpickler still decides which globals are allowed.
"""

import copyreg
import pickle
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, Self

from torch.serialization import MAGIC_NUMBER, StorageType

PROTOCOL = 2
# The first bytes of a file in the format before torch 1.6, for each pickle protocol.
LEGACY_SIGNATURES = tuple(pickle.dumps(MAGIC_NUMBER, protocol) for protocol in range(2, pickle.HIGHEST_PROTOCOL + 1))
STORAGE_HEADER_BYTES = 8  # in that format, the element count precedes each storage


def is_torch_file(path: Path) -> bool:
    return _read_signature(path).startswith((b"PK\x03\x04", *LEGACY_SIGNATURES))


def read_pickle_record(path: Path) -> bytes:
    """Return the pickle inside a zip file of `torch.save`, or no bytes for any other file."""
    try:
        with zipfile.ZipFile(path) as archive:
            return next((archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")), b"")
    except zipfile.BadZipFile:
        return b""


@contextmanager
def convert_archive(path: Path) -> Iterator[Path]:
    """Yield the path of a temporary converted copy, or `path` itself if it needs no conversion or cannot be parsed."""
    is_legacy = _read_signature(path).startswith(LEGACY_SIGNATURES)
    if not is_legacy and read_pickle_record(path)[:2] in (b"", pickle.PROTO + bytes([PROTOCOL])):
        yield path
        return
    with TemporaryDirectory() as temporary_directory:
        output_path = Path(temporary_directory, "weights.pt")
        try:
            with zipfile.ZipFile(output_path, "w") as output:
                (_convert_legacy if is_legacy else _convert_zip)(path, output)
        except (OSError, MemoryError):
            raise
        except Exception:  # a damaged pickle can raise any type; the caller's loader then rejects the original file
            output_path = path
        yield output_path


def _read_signature(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(max(map(len, LEGACY_SIGNATURES)))


def _convert_zip(path: Path, output: zipfile.ZipFile) -> None:
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as source, output.open(name, "w", force_zip64=True) as target:
                if name.endswith("/data.pkl"):
                    _PlaceholderPickler(target, PROTOCOL).dump(_PlaceholderUnpickler(source).load())
                else:
                    shutil.copyfileobj(source, target)


def _convert_legacy(path: Path, output: zipfile.ZipFile) -> None:
    """The file has five pickles (magic number, version, system, content, storage keys), followed by the storages."""
    with path.open("rb") as file:
        for _ in range(3):
            _PlaceholderUnpickler(file).load()
        unpickler = _PlaceholderUnpickler(file)
        with output.open("archive/data.pkl", "w", force_zip64=True) as target:
            _PlaceholderPickler(target, PROTOCOL).dump(unpickler.load())
        output.writestr("archive/version", "3\n")
        for key in _PlaceholderUnpickler(file).load():
            element_count = int.from_bytes(file.read(STORAGE_HEADER_BYTES), "little")
            byte_count = element_count * StorageType(unpickler.storage_type_names[key]).dtype.itemsize
            if file.tell() + byte_count > path.stat().st_size:
                raise EOFError(f"storage {key} is truncated")
            output.writestr(f"archive/data/{key}", file.read(byte_count))


class _Placeholder:
    """A subclass represents a global. An instance records the operations that the pickle applies to its result."""

    function: Any = None  # what REDUCE called; None after NEWOBJ, which calls only `__new__`
    state: Any = None
    args: tuple[Any, ...]
    list_items: list[Any]
    dict_items: list[tuple[Any, Any]]

    def __new__(cls, *args: Any) -> Self:
        instance = super().__new__(cls)
        instance.args, instance.list_items, instance.dict_items = args, [], []
        return instance

    def __init__(self, *_args: Any) -> None:
        self.function = type(self)

    def __call__(self, *args: Any) -> "_Placeholder":
        result = _Placeholder(*args)
        result.function = self
        return result

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.dict_items.append((key, value))

    def extend(self, items: list[Any]) -> None:
        self.list_items.extend(items)

    def __reduce__(self) -> tuple[Any, ...]:
        allocate = copyreg.__newobj__  # type: ignore[attr-defined]
        constructor = (self.function, self.args) if self.function else (allocate, (type(self), *self.args))
        return *constructor, self.state, iter(self.list_items), iter(self.dict_items)


@dataclass(frozen=True)
class _PersistentId:
    value: tuple[Any, ...]


class _PlaceholderUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8")
        self.storage_type_names: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> Any:
        owner, _, attribute = name.rpartition(".")
        if owner:  # protocol 2 has no qualified names
            return self.find_class("builtins", "getattr")(self.find_class(module, owner), attribute)
        return type(name, (_Placeholder,), {"__module__": module})

    def persistent_load(self, persistent_id: Any) -> Any:
        if persistent_id[0] == "module":  # the legacy format stores a module class together with its source code
            return persistent_id[1]
        _, storage_type, key, _, _, *view_metadata = persistent_id
        if any(view_metadata):
            raise pickle.UnpicklingError("storage views are not supported")
        self.storage_type_names[key] = storage_type.__name__
        return _PersistentId(persistent_id[:5])


class _PlaceholderPickler(pickle._Pickler):
    """The C implementation would import each global to verify its name."""

    def persistent_id(self, value: Any) -> Any:
        return value.value if isinstance(value, _PersistentId) else None

    def save_global(self, value: Any, name: str | None = None) -> None:
        self.write(pickle.GLOBAL + f"{value.__module__}\n{value.__name__}\n".encode())  # type: ignore[attr-defined]
        self.memoize(value)  # type: ignore[attr-defined]
