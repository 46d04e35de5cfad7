"""Synthetic street scenes with depth, instance masks and background labels, for the demo and for tests."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from sfodkit.data.formats.cityscapes import STUFF, THINGS
from sfodkit.runtime.files import write_buffered
from sfodkit.structures import Mask, Pixels

HEIGHT, WIDTH = 128, 256
HORIZON, KERB_BACK, KERB_FRONT = 10, 78, 88  # rows
CAMERA_HEIGHT, FOCAL_LENGTH, SKY_DEPTH = 5.0, 220.0, 100.0  # metres, pixels, metres
FRONTAGES = ("building", "vegetation", "wall")
CLASSES = ("car", "person")
_LABEL_IDS = {name: label for label, name in (STUFF | THINGS).items()}


@dataclass(frozen=True)
class Scene:
    pixels: Pixels
    depth: Mask  # metres
    ids: Mask  # as in Cityscapes: a background's label id, or an object's times 1000 plus its instance index


def render(seed: int | Sequence[int], person_background: str | None = None) -> Scene:
    """Render a side view of a street: sky, frontages, a pavement with people, and a road with cars.

    `person_background` introduces a context bias: only figures in front of that frontage class are labelled as people.
    The other figures look the same but are labelled as background.
    """
    street = _StreetCanvas(np.random.default_rng(seed))
    street.draw_ground()
    frontages = street.draw_frontages()
    for left, right, name in frontages:
        if street.rng.random() < 0.75:
            street.draw_person(int(street.rng.integers(left + 14, right - 13)), person_background in (None, name))
    # The context bias is measured on people, so cars must not occlude them.
    for row in sorted(street.rng.integers(112 if person_background else 96, HEIGHT - 1, street.rng.integers(1, 4))):
        street.draw_car(int(row))
    illumination = street.rng.uniform(0.8, 1.15) * street.rng.uniform(0.95, 1.05, 3)
    noisy = cv2.GaussianBlur(street.colour, (0, 0), 0.5) * illumination + street.rng.normal(0, 3, street.colour.shape)
    return Scene(noisy.clip(0, 255).astype(np.uint8), street.depth, street.ids)


def add_fog(pixels: Pixels, depth: Mask, beta: float, airlight: float = 215) -> Pixels:
    """Apply Koschmieder's law: the transmission at `depth` metres is exp(-beta * depth), and the rest is `airlight`."""
    transmission = np.exp(-beta * depth)[..., None]
    return (transmission * pixels + (1 - transmission) * airlight).round().astype(np.uint8)


def write_scenes(root: Path, split: str, scenes: Sequence[Scene], beta: float = 0, labels: bool = True) -> None:
    """Write `scenes` in the Cityscapes layout, with fog of attenuation coefficient `beta`."""
    for index, scene in enumerate(scenes):
        stem = f"{split}/rendered/rendered_{index:06}"
        files = {f"leftImg8bit/{stem}_leftImg8bit.png": add_fog(scene.pixels, scene.depth, beta)}
        if labels:
            files[f"gtFine/{stem}_gtFine_instanceIds.png"] = scene.ids.astype(np.uint16)
        for name, content in files.items():
            with write_buffered(root / name, sync=False) as file:
                Image.fromarray(content).save(file, "PNG", compress_level=1)


class _StreetCanvas:
    """A canvas of colour, depth and ids that is drawn back to front."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.colour = np.zeros((HEIGHT, WIDTH, 3), np.float32)
        self.depth = np.zeros((HEIGHT, WIDTH), np.float32)
        self.ids = np.zeros((HEIGHT, WIDTH), np.int32)
        self.object_count = 0

    def draw_ground(self) -> None:
        rows = np.arange(HEIGHT)[:, None].repeat(WIDTH, 1)
        self._fill_mask(
            rows < KERB_BACK, self._sample_colour(150, 190, 235) + rows[..., None] * 0.5, SKY_DEPTH, _LABEL_IDS["sky"]
        )
        self._fill_mask(
            rows >= KERB_BACK,
            self._sample_colour(175, 168, 160) + self._sample_texture(6),
            _compute_depth(rows),
            _LABEL_IDS["sidewalk"],
        )
        self._fill_mask(
            rows >= KERB_FRONT,
            self._sample_colour(85, 85, 90) + self._sample_texture(6),
            _compute_depth(rows),
            _LABEL_IDS["road"],
        )
        for left in range(int(self.rng.integers(-40, 0)), WIDTH, 48):
            self._fill_mask(_build_rectangle(left, 106, left + 22, 107), (225, 225, 215))

    def draw_frontages(self) -> list[tuple[int, int, str]]:
        edges = [0, *(WIDTH * part // 4 + int(self.rng.integers(-12, 13)) for part in (1, 2, 3)), WIDTH]
        names = self.rng.permutation([*FRONTAGES, str(self.rng.choice(FRONTAGES))]).tolist()
        for left, right, name in zip(edges, edges[1:], names):
            top = int(self.rng.integers(4, 38))
            outline = _build_rectangle(left, top, right - 1, KERB_BACK - 1)
            if name == "vegetation":
                for centre in range(left + 8, right - 7, 10):
                    outline |= _build_ellipse(centre, top, 9, self.rng.uniform(3, 9))
                colour = self._sample_colour(60, 120, 55) + self._sample_texture(26)
            else:
                colour = self._sample_colour(
                    *((190, 175, 150) if name == "building" else (160, 85, 65))
                ) + self._sample_texture(5)
            self._fill_mask(outline, colour, _compute_depth(KERB_BACK), _LABEL_IDS[name])
            if name == "building":
                for x in range(left + 5, right - 9, 14):
                    for y in range(top + 5, KERB_BACK - 12, 14):
                        self._fill_mask(_build_rectangle(x, y, x + 6, y + 7), self._sample_colour(80, 100, 125))
            elif name == "wall":
                self._fill_mask(outline & (np.arange(HEIGHT)[:, None] % 5 == 0), (190, 170, 155))
        return list(zip(edges, edges[1:], names))

    def draw_person(self, x: int, labelled: bool) -> None:
        feet = int(self.rng.integers(KERB_BACK + 1, KERB_BACK + 6))
        unit = self.rng.uniform(1.7, 2.1) * _compute_pixels_per_metre(feet) / 8
        stride = self.rng.uniform(0.3, 1.0) * unit
        legs = [
            _build_rectangle(x + offset - unit * 0.4, feet - 3.8 * unit, x + offset + unit * 0.4, feet)
            for offset in (-stride, stride)
        ]
        parts = [
            (legs[0] | legs[1], self.rng.uniform(10, 90, 3)),
            (_build_ellipse(x, feet - 5 * unit, 1.5 * unit, 1.9 * unit), self.rng.uniform(0, 255, 3)),
            (_build_ellipse(x, feet - 7.3 * unit, 0.85 * unit, 0.85 * unit), self._sample_colour(215, 165, 130)),
        ]
        self._draw_object("person" if labelled else None, parts, feet)

    def draw_car(self, row: int) -> None:
        unit = _compute_pixels_per_metre(row) * self.rng.uniform(0.65, 0.85)
        x, half_width = self.rng.uniform(15, WIDTH - 15), self.rng.uniform(1.7, 2.2) * unit
        cabin, body_colour = x + self.rng.uniform(-0.3, 0.3) * unit, self.rng.uniform(0, 255, 3)
        wheels = [x - 0.62 * half_width, x + 0.62 * half_width]
        parts = [
            (_build_ellipse(cabin, row - 0.9 * unit, 0.62 * half_width, 0.6 * unit), body_colour),
            (
                _build_ellipse(cabin, row - 0.95 * unit, 0.5 * half_width, 0.42 * unit),
                self._sample_colour(150, 190, 210),
            ),
            (_build_rectangle(x - half_width, row - 0.9 * unit, x + half_width, row - 0.28 * unit), body_colour),
            *(
                (_build_ellipse(wheel_x, row - 0.33 * unit, 0.33 * unit, 0.33 * unit), (20, 20, 20))
                for wheel_x in wheels
            ),
            *(
                (_build_ellipse(wheel_x, row - 0.33 * unit, 0.13 * unit, 0.13 * unit), (190, 190, 190))
                for wheel_x in wheels
            ),
        ]
        self._draw_object("car", parts, row)

    def _draw_object(self, name: str | None, parts: Sequence[tuple[Mask, Any]], row: int) -> None:
        for mask, colour in parts:
            self._fill_mask(mask, colour, _compute_depth(row), name and _LABEL_IDS[name] * 1000 + self.object_count)
        self.object_count += 1

    def _fill_mask(self, mask: Mask, colour: Any, depth: Any = None, label: Any = None) -> None:
        np.copyto(self.colour, colour, where=mask[..., None])
        for layer, values in ((self.depth, depth), (self.ids, label)):
            if values is not None:
                np.copyto(layer, values, where=mask)

    def _sample_colour(self, *colour: float) -> Any:
        return np.array(colour) + self.rng.normal(0, 12) + self.rng.normal(0, 5, 3)

    def _sample_texture(self, strength: float) -> Any:
        coarse = self.rng.normal(0, strength, (HEIGHT // 3, WIDTH // 3))
        return cv2.resize(coarse, (WIDTH, HEIGHT))[..., None]


def _compute_pixels_per_metre(row: Any) -> Any:
    return np.maximum(row - HORIZON, 1) / CAMERA_HEIGHT


def _compute_depth(row: Any) -> Any:
    return FOCAL_LENGTH / _compute_pixels_per_metre(row)


def _build_rectangle(left: float, top: float, right: float, bottom: float) -> Mask:
    y, x = np.ogrid[:HEIGHT, :WIDTH]
    return (x >= left) & (x <= right) & (y >= top) & (y <= bottom)


def _build_ellipse(centre_x: float, centre_y: float, radius_x: float, radius_y: float) -> Mask:
    y, x = np.ogrid[:HEIGHT, :WIDTH]
    return ((x - centre_x) / radius_x) ** 2 + ((y - centre_y) / radius_y) ** 2 <= 1
