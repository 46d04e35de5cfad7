"""YOLO's text files, with Ultralytics' data.yaml or with the list of class names that a labelling tool writes."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from more_itertools import map_reduce

from sfodkit.data.dataset import Sample
from sfodkit.data.formats.base import Format, list_image_refs
from sfodkit.data.formats.directory import read_file_list
from sfodkit.data.formats.pairing import index_by_relative_stem, normalise_path
from sfodkit.data.formats.parsing import locate_errors, parse_class_name, read_lines, read_yaml
from sfodkit.data.formats.sidecars import SidecarFormat, SplitPaths
from sfodkit.data.formats.yolo_rows import parse_rows
from sfodkit.data.io.images import ImageRef
from sfodkit.data.io.walking import find_child, list_files, list_subdirectories
from sfodkit.data.splits import get_split_role
from sfodkit.errors import NoLabels, SfodkitError

DATA_YAML_NAMES = ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml")
CLASS_LIST_NAMES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
NON_SPLIT_KEYS = ("path", "names", "nc", "download", "kpt_shape", "kpt_names", "flip_idx", "channels", "yaml_file")


class Yolo(Format):
    title = "YOLO"

    @staticmethod
    def matches_path(path: Path) -> bool:
        return bool(find_child(path, *DATA_YAML_NAMES)) if path.is_dir() else path.suffix.lower() in (".yaml", ".yml")

    @classmethod
    def may_contain_labels(cls, path: Path) -> bool:
        files = list_files(path, (".yaml", ".yml"))
        return len(files) == 1 and b"names:" in files[0].read_bytes()

    @cached_property
    def file(self) -> Path:
        if self.path.is_file():
            return self.path
        return find_child(self.path, *DATA_YAML_NAMES) or list_files(self.path, (".yaml", ".yml"))[0]

    @cached_property
    def content(self) -> dict[str, Any]:
        return read_yaml(self.file)

    def list_images(self) -> list[ImageRef]:
        images: list[ImageRef] = []
        entries = self.select_split(splits := self._parse_splits() or self._list_discovered_splits())
        # Ultralytics requires `val`, so a dataset with one split often lists the same images under both keys.
        self.split = next(
            (name for name in splits if get_split_role(name) == "train" and splits[name] == entries), self.split
        )
        for entry in entries:
            if (resolved := self._resolve_entry(entry)) is None:
                raise SfodkitError(f"{self.file}: the {self.split} images are not at {self._list_roots()[0] / entry}")
            root, source = resolved
            images += list_image_refs(source) if source.is_dir() else map(ImageRef, read_file_list(source, root))
        return list(dict.fromkeys(images))

    def list_label_files(self) -> list[Path]:
        return [self.file, *filter(None, self._find_label_files(self.list_images()).values())]

    def read_samples(self) -> Iterator[Sample]:
        names, images = _parse_class_names(self.file, self.content), self.list_images()
        self.categories = {index + 1: name for index, name in names.items()}
        with locate_errors(self.file, "kpt_shape"):
            keypoint_count, keypoint_dimensions = map(int, self.content.get("kpt_shape", (0, 0)))
        files = self._find_label_files(images)
        if images and not any(files.values()):
            expected = self._get_label_directory(images[0].path.parent)
            raise NoLabels(f"found no label files for the {self.split} split; expected them in {expected}")
        self.left_out["images with no label file, which count as empty"] = list(files.values()).count(None)
        for image in images:
            yield (
                parse_rows(file, image, names, keypoint_count * keypoint_dimensions)
                if (file := files[image.path])
                else Sample(image, [])
            )

    def _find_label_files(self, images: list[ImageRef]) -> dict[Path, Path | None]:
        label_by_image: dict[Path, Path | None] = {}
        for directory, paths in map_reduce((image.path for image in images), lambda path: path.parent).items():
            labels = {
                normalise_path(file.stem): file for file in list_files(self._get_label_directory(directory), {".txt"})
            }
            label_by_image |= {path: labels.get(normalise_path(path.stem)) for path in paths}
            # a.jpg and a.png cannot share a.txt.
            index_by_relative_stem((path for path in paths if label_by_image[path]), directory)
        return label_by_image

    def _parse_splits(self) -> dict[str, list[str]]:
        """Return the paths by split. A key is a split if it has a split's name or resolves to a directory or a list."""
        entries = {
            name: list(map(str, value)) if isinstance(value, list) else [value]
            for name, value in self.content.items()
            if name not in NON_SPLIT_KEYS and isinstance(value, str | list) and value
        }

        def is_image_source(entry: str) -> bool:
            resolved = self._resolve_entry(entry) if len(entry) < 255 else None
            return resolved is not None and (resolved[1].is_dir() or resolved[1].suffix.lower() == ".txt")

        return {name: paths for name, paths in entries.items() if get_split_role(name) or is_image_source(paths[0])}

    @cached_property
    def _discovered_paths(self) -> dict[str, SplitPaths]:
        """The directories beside a data.yaml that lists no split, as supervision writes it."""
        return {} if self._parse_splits() else Darknet.find_split_paths(next(filter(Path.is_dir, self._list_roots())))

    def _list_discovered_splits(self) -> dict[str, list[str]]:
        root = next(filter(Path.is_dir, self._list_roots()))
        return {name: [part.images.relative_to(root).as_posix()] for name, part in self._discovered_paths.items()}

    def _get_label_directory(self, image_directory: Path) -> Path:
        for part in self._discovered_paths.values():
            if image_directory.is_relative_to(part.images):
                return part.labels / image_directory.relative_to(part.images)
        return _infer_label_directory(image_directory)

    def _list_roots(self) -> list[Path]:
        """Return the candidate roots. `path` is often relative to a datasets directory, or from another machine."""
        yaml_directory, base = (
            self.file.parent,
            Path(str(self.content.get("path") or ".").replace("\\", "/")).expanduser(),
        )
        return (
            [yaml_directory]
            if base == Path()
            else [yaml_directory / base, yaml_directory.parent / base, base, yaml_directory]
        )

    def _resolve_entry(self, entry: str) -> tuple[Path, Path] | None:
        path_text = entry.replace("\\", "/")
        variants = [path_text, path_text.removeprefix("../")]  # Roboflow writes "../train/images" for ./train/images
        variants = variants[::-1] if "roboflow" in self.content else variants
        return next(
            (
                (root, root / variant)
                for root in self._list_roots()
                for variant in variants
                if (root / variant).exists()
            ),
            None,
        )


class Darknet(SidecarFormat):
    """YOLO labels as labelImg, Label Studio and CVAT's "YOLO 1.1" export them."""

    title = "YOLO"
    suffix = ".txt"
    treat_unlabelled_as_empty = True

    @staticmethod
    def matches_path(path: Path) -> bool:
        return Darknet.has_labelled_splits(path)

    @classmethod
    def may_contain_labels(cls, path: Path) -> bool:
        return bool(Darknet.find_first_label_file(path))

    @classmethod
    def find_split_paths(cls, root: Path) -> dict[str, SplitPaths]:
        subsets = {
            directory.name[4:-5]: SplitPaths(directory, directory) for directory in sorted(root.glob("obj_*_data/"))
        }
        return subsets or super().find_split_paths(root)

    @cached_property
    def class_names(self) -> dict[int, str]:
        if self._data_yaml:
            return _parse_class_names(self._data_yaml, read_yaml(self._data_yaml))
        if (file := _find_names_file(self.path)) is None:
            raise NoLabels(f"{self.path} has text labels, but no data.yaml or classes.txt that names their classes")
        return {index: parse_class_name(name) for index, (_, name) in enumerate(read_lines(file))}

    @cached_property
    def _data_yaml(self) -> Path | None:
        """The split's data.yaml, if any. supervision writes one for each exported split."""
        images = self.select_split_paths(self.path).images
        directories = (directory for directory in (images, images.parent) if directory.is_relative_to(self.path))
        return next(filter(None, (find_child(directory, *DATA_YAML_NAMES) for directory in directories)), None)

    def parse_sample(self, file: Path, image: ImageRef) -> Sample:
        return parse_rows(file, image, self.class_names, 0 if self._data_yaml else None)

    def read_samples(self) -> Iterator[Sample]:
        self.categories = {index + 1: name for index, name in self.class_names.items()}
        return super().read_samples()


def _parse_class_names(file: Path, content: dict[str, Any]) -> dict[int, str]:
    with locate_errors(file, "names"):
        names = content["names"]
        pairs = enumerate(names) if isinstance(names, list) else names.items()
        names_by_index = dict(sorted((int(index), parse_class_name(name)) for index, name in pairs))
        if int(content.get("nc") or len(names_by_index)) != len(names_by_index):
            raise ValueError(f"there are {len(names_by_index)}, but nc is {content['nc']}")
    return names_by_index


def _find_names_file(root: Path) -> Path | None:
    candidates = (
        directory / name for directory in (root, *list_subdirectories(root).values()) for name in CLASS_LIST_NAMES
    )
    return next(filter(Path.is_file, candidates), None)


def _infer_label_directory(directory: Path) -> Path:
    parts = list(directory.absolute().parts)
    if not (image_indices := [index for index, part in enumerate(parts) if part.casefold() == "images"]):
        return directory
    parent = Path(*parts[: image_indices[-1]])
    labels = Path(find_child(parent, "labels") or parent / "labels", *parts[image_indices[-1] + 1 :])
    return labels if labels.is_dir() or not list_files(directory, {".txt"}) else directory
