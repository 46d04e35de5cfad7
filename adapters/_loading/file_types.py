"""Identify files that are not trainable checkpoints, for error messages."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

from sfodkit.errors import format_names

EXPORT_MESSAGE = "export, which cannot be trained; use the checkpoint that it was exported from"
EXPORT_FORMATS = {
    ".onnx": "an ONNX",
    ".engine": "a TensorRT",
    ".trt": "a TensorRT",
    ".tflite": "a LiteRT",
    ".pb": "a TensorFlow",
    ".mlmodel": "a Core ML",
    ".xml": "an OpenVINO",
    ".pte": "an ExecuTorch",
    ".pt2": "a torch.export",
}
FILE_SIGNATURES: dict[bytes | tuple[bytes, ...], str] = {
    b"version https://git-lfs": "a Git LFS pointer, not the weights; fetch those with `git lfs pull`",
    (b"<!doctype html", b"<html"): "a web page, not a checkpoint; the download failed",
    (b"\xff\xd8\xff", b"\x89png"): "an image, not a checkpoint",
    b"\x89hdf": "a Keras or other HDF5 file, not a PyTorch checkpoint",
    (b"\x1f\x8b", b"7z\xbc\xaf", b"rar!"): "an archive, not a checkpoint; unpack it first",
}


def describe_invalid_file(
    path: Path, unsafe_globals: Sequence[str], default: str = "is not a checkpoint, or is damaged"
) -> str:
    """Return why `path` cannot be loaded, as the text that follows its name in an error message."""
    with path.open("rb") as file:
        header = file.read(64)
    if not header:
        return "is empty, so it is not a checkpoint"
    for signatures, description in FILE_SIGNATURES.items():
        if header.lstrip().lower().startswith(signatures):
            return f"is {description}"
    if description := EXPORT_FORMATS.get(
        ".onnx" if header[:1] == b"\x08" and b"pytorch" in header else path.suffix.lower(), ""
    ):
        return f"is {description} {EXPORT_MESSAGE}"
    if path.suffix.lower() in (".yaml", ".yml", ".json", ".cfg"):
        return "is a configuration file, not a checkpoint"
    return _describe_archive(path, unsafe_globals) or default


def _describe_archive(path: Path, unsafe_globals: Sequence[str]) -> str | None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.rpartition("/")[2] for name in archive.namelist()]
    except zipfile.BadZipFile:
        return None
    if "constants.pkl" in names:
        return f"is a TorchScript {EXPORT_MESSAGE}"
    if "data.pkl" not in names:
        return "is an archive, not a checkpoint; unpack it first"
    if any(name.startswith("models.yolo.") for name in unsafe_globals):
        return "is from the YOLOv5, v7 or v9 repository, and needs that code; only Ultralytics models are supported"
    if unsafe_globals:
        return (
            f"was not loaded because unpickling it would run code ({format_names(unsafe_globals, 3)}); "
            "load the model with your own code in Python and pass it to Adapter.wrap, or save its state_dict() instead"
        )
    return None
