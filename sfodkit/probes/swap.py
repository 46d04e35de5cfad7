"""Background swap: all pixels outside the objects are replaced."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sfodkit.probes.backgrounds import Backgrounds
from sfodkit.probes.image import ProbedImage
from sfodkit.probes.records import Record, Records
from sfodkit.structures import Pixels


def paste_objects(probed: ProbedImage, background: Pixels) -> Tensor:
    """Return the input canvas with the objects pasted on `background`. The padding is unchanged."""
    canvas = probed.batch.pixels[0].clone()
    canvas[:, *probed.letterbox.window] = torch.from_numpy(background).to(canvas.device).permute(2, 0, 1) / 255
    return torch.lerp(canvas, probed.batch.pixels[0], probed.foreground)


def measure_image(probed: ProbedImage, backgrounds: Backgrounds, index: int, trial_count: int) -> Record:
    size = probed.letterbox.resized
    canvases = (paste_objects(probed, backgrounds.generate(trial, index, size)) for trial in range(trial_count))
    return {
        f"swap_{trial}": probed.get_scoring_detections(candidates)
        for trial, candidates in enumerate(probed.forward_canvases(canvases))
    }


def summarise_records(records: Records, backgrounds: Backgrounds, trial_count: int) -> dict[str, Any]:
    clean, swapped = records.compute_ap50(), [records.compute_ap50(f"swap_{trial}") for trial in range(trial_count)]
    means = [float(np.mean(list(scores.values()))) for scores in swapped]
    return {
        "map50": float(np.mean(means)),
        "deviation": float(np.std(means, ddof=1)),
        "trials": [
            {"trial": trial + 1, "background": backgrounds.get_name(trial), "map50": mean}
            for trial, mean in enumerate(means)
        ],
        "classes": [
            {
                "class": name,
                "ap50_clean": value,
                "ap50_swapped": float(np.mean([scores[name] for scores in swapped])),
                "deviation": float(np.std([scores[name] for scores in swapped], ddof=1)),
            }
            for name, value in clean.items()
        ],
    }
