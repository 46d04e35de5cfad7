"""Association probe: MMD between the features of background-dependent objects and others, within and across domains."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sfodkit.probes import statistics
from sfodkit.probes.drops import DropOutcome
from sfodkit.probes.mmd import KERNELS, compute_median_scale, compute_mmd
from sfodkit.probes.records import Array, Records, Row, find_cam_rows

FOLD_COUNT, MIN_FOLDS = 6, 4
MIN_GROUP_SIZE = 2  # the minimum sample size on each side of an MMD, within one fold
MIN_REPORTED_GROUP_SIZE = 5  # the same, for a value that is reported without folds
MIN_DENOMINATOR = 0.01  # the MMD of these kernels is at most 8
OBJECT, CONTEXT = 0, 1


@dataclass(frozen=True)
class Pair:
    """The objects of one class under the suppression of one background, in one domain."""

    features: Sequence[Array]  # for each layer [N, 2, C], of the objects that have a CAM
    associated: Array  # [N]: dropped when the background is suppressed
    folds: Array  # [N]
    dropped: Array  # [M], of all true positives
    dropped_folds: Array  # [M]

    def select_fold(self, index: int) -> "Pair":
        cam_mask, drop_mask = self.folds == index, self.dropped_folds == index
        features = [layer[cam_mask] for layer in self.features]
        return Pair(
            features,
            self.associated[cam_mask],
            self.folds[cam_mask],
            self.dropped[drop_mask],
            self.dropped_folds[drop_mask],
        )

    @property
    def group_size(self) -> int:
        return int(min(self.associated.sum(), (~self.associated).sum()))

    def sample_groups(self, layer: int, size: int | None = None, seed: int = 0) -> tuple[Array, Array]:
        """Return equally large samples of associated and other features, since MMD's bias depends on the sizes."""
        rng, features = np.random.default_rng(seed), self.features[layer]
        first, second = (rng.permutation(features[rows]) for rows in (self.associated, ~self.associated))
        return first[: size or self.group_size], second[: size or self.group_size]


def compute_distances(
    pair: Pair, layer: int, kernel: str, scale: float | None = None, seed: int = 0
) -> dict[str, float]:
    """Return the MMD from the features of non-associated objects to those of associated ones (Eq. 4)."""
    associated, others = pair.sample_groups(layer, seed=seed)
    scale = scale or compute_median_scale(np.concatenate([*associated, *others]))
    parts = {"f": OBJECT, "b": CONTEXT}
    return {
        f"{first}2{second}": compute_mmd(others[:, parts[first]], associated[:, parts[second]], kernel, scale)
        for first in parts
        for second in parts
    }


def compute_gradient_from_distances(pair: Pair, terms: Sequence[Mapping[str, float]]) -> float | None:
    """Return Eq. 3 with its denominator averaged over `terms`, or None if that is near zero."""
    denominator = float(np.mean([term["f2b"] + term["b2f"] - term["f2f"] - term["b2b"] for term in terms]))
    return float(pair.dropped.mean()) / denominator if denominator > MIN_DENOMINATOR else None


def compute_gradient(pair: Pair, kernel: str) -> float | None:
    """Return the domain association gradient over all layers, or None with too few objects."""
    if pair.group_size < MIN_GROUP_SIZE:
        return None
    return compute_gradient_from_distances(
        pair, [compute_distances(pair, layer, kernel) for layer in range(len(pair.features))]
    )


def compute_layer_sums(
    source: Pair, target: Pair, layer: int, kernel: str, scale: float | None = None, seed: int = 0
) -> list[float]:
    """Return f2b + b2f between the domains at `layer`, for associated objects and for the others (Eq. 5-6)."""
    size = min(source.group_size, target.group_size)
    source_groups, target_groups = source.sample_groups(layer, size, seed), target.sample_groups(layer, size, seed)
    scale = scale or compute_median_scale(
        np.concatenate([vectors for group in (*source_groups, *target_groups) for vectors in group])
    )
    return [
        compute_mmd(source_group[:, OBJECT], target_group[:, CONTEXT], kernel, scale)
        + compute_mmd(source_group[:, CONTEXT], target_group[:, OBJECT], kernel, scale)
        for source_group, target_group in zip(source_groups, target_groups)
    ]


def compute_cross_domain_sums(source: Pair, target: Pair, kernel: str) -> tuple[float | None, float | None]:
    """Return the mean of `compute_layer_sums` over the layers, or Nones with too few objects."""
    if min(source.group_size, target.group_size) < MIN_GROUP_SIZE:
        return None, None
    associated, others = np.mean(
        [compute_layer_sums(source, target, layer, kernel) for layer in range(len(source.features))], axis=0
    )
    return float(associated), float(others)


def read_pairs(records: Records, layer_count: int) -> dict[tuple[str, str], Pair]:
    keys = [f"cam_features_{stage}" for stage in range(layer_count)]
    cams, pairs = records.read_table("cam_hit", *keys), {}
    for label, background in enumerate(records.dataset.background_names) if cams else ():
        if not (hits := records.read_table("label", f"zeroed_{label}")):
            continue
        is_finite = np.all([np.isfinite(cams[key]).all((1, 2)) for key in keys], axis=0)
        valid_indices = np.flatnonzero(is_finite & np.isin(cams["image"], hits["image"]))
        rows = find_cam_rows(hits, cams)[valid_indices]
        dropped, folds = hits[f"zeroed_{label}"] != DropOutcome.KEPT, hits["image"] % FOLD_COUNT
        for class_index in np.unique(hits["label"][rows]):
            cam_mask, class_mask = hits["label"][rows] == class_index, hits["label"] == class_index
            features = [cams[key][valid_indices[cam_mask]] for key in keys]
            pair = Pair(
                features, dropped[rows[cam_mask]], folds[rows[cam_mask]], dropped[class_mask], folds[class_mask]
            )
            pairs[records.match.names[class_index], background] = pair
    return pairs


def summarise_records(domains: Mapping[str, Records], layers: Sequence[str]) -> dict[str, Any]:
    pairs = {domain: read_pairs(records, len(layers)) for domain, records in domains.items()}
    summary: dict[str, Any] = {"gradients": [], "distances": []}
    for domain, domain_pairs in pairs.items():
        for (name, background), pair in domain_pairs.items():
            if not pair.associated.any():
                continue
            counts = {"associated": int(pair.associated.sum()), "not_associated": int((~pair.associated).sum())}
            is_measurable = pair.group_size >= MIN_REPORTED_GROUP_SIZE
            for kernel in KERNELS:
                subject = {"domain": domain, "class": name, "background": background, "kernel": kernel}
                value = compute_gradient(pair, kernel) if is_measurable else None
                result = {"drop_rate": float(pair.dropped.mean()), "gradient": value}
                summary["gradients"].append(
                    subject | counts | result | {"note": "" if value else statistics.NOT_MEASURABLE}
                )
                for index, layer in enumerate(layers) if is_measurable else ():
                    summary["distances"].append(subject | {"layer": layer} | compute_distances(pair, index, kernel))
    if len(pairs) == 2:
        summary["comparisons"] = list(compare_domains(*pairs.values()))
        summary["cases"] = count_cases(summary["comparisons"])
    return summary


def count_cases(comparisons: Sequence[Row]) -> list[Row]:
    cases = Counter((row["comparison"], row["kernel"], row["case"]) for row in comparisons)
    return [
        {"comparison": comparison, "kernel": kernel}
        | {case: cases[comparison, kernel, case] for case in ("C1", "C2", "C3", statistics.NOT_MEASURABLE)}
        for comparison in COMPARISONS
        for kernel in KERNELS
    ]


# Each returns two values for a fold. C1: the first is lower. C2: it is higher. C3: no significant difference.
COMPARISONS: dict[str, Callable[[Pair, Pair, str], tuple[float | None, float | None]]] = {
    "gradient: source, target": lambda source, target, kernel: (
        compute_gradient(source, kernel),
        compute_gradient(target, kernel),
    ),
    "cross-domain MMD: associated, others": compute_cross_domain_sums,
}


def compare_domains(source: Mapping[tuple[str, str], Pair], target: Mapping[tuple[str, str], Pair]) -> Iterator[Row]:
    """Yield a paired test for each comparison, kernel and pair. Replicates are disjoint folds of the images."""
    shared_keys = [
        key for key in source if key in target and (source[key].associated.any() or target[key].associated.any())
    ]
    for comparison, compute_values in COMPARISONS.items():
        for kernel in KERNELS:
            rows: list[Row] = []
            for key in shared_keys:
                folds = [
                    compute_values(source[key].select_fold(index), target[key].select_fold(index), kernel)
                    for index in range(FOLD_COUNT)
                ]
                subject = {"comparison": comparison, "kernel": kernel, "class": key[0], "background": key[1]}
                rows.append(subject | compare_replicates(folds))
            tested = [row for row in rows if row["p"] is not None]
            for row, adjusted in zip(tested, statistics.adjust_holm([row["p"] for row in tested])):
                row.update(p_holm=adjusted, case=classify_case(row, adjusted))
            yield from rows


def classify_case(row: Row, p: float) -> str:
    return "C3" if p >= statistics.ALPHA else "C1" if row["first"] < row["second"] else "C2"


def compare_replicates(replicates: Sequence[Any]) -> Row:
    """Return a paired test of the `replicates` that have both values, if there are at least `MIN_FOLDS`."""
    folds = [values for values in replicates if None not in values]
    row: Row = dict.fromkeys(
        ("first", "second", "difference_low", "difference_high", "shapiro_p", "test", "p", "p_holm")
    )
    if len(folds) >= MIN_FOLDS:
        first, second = np.transpose(folds)
        low, high = statistics.compute_paired_interval(first, second)
        row.update(first=float(first.mean()), second=float(second.mean()), difference_low=low, difference_high=high)
        row.update(statistics.run_paired_test(first, second))
    return {"folds": len(folds)} | row | {"case": statistics.NOT_MEASURABLE}


def embed_features(domains: Mapping[str, Records], stage: int, method: str) -> list[Row]:
    """Return a 2D embedding, by `method`, of the most frequent class's object and context features at `stage`."""
    rows, vectors = [], []
    for domain, records in domains.items():
        for _, record in records.iter_records("label", "cam_hit", f"cam_features_{stage}"):
            for label, features in zip(record["label"][record["cam_hit"]], record[f"cam_features_{stage}"]):
                for part, vector in zip(("object", "context"), features) if np.isfinite(features).all() else ():
                    rows.append({"domain": domain, "class": records.match.names[label], "part": part})
                    vectors.append(vector)
    most_frequent = Counter(row["class"] for row in rows).most_common(1)
    if not most_frequent or most_frequent[0][1] < statistics.MIN_OBJECTS:
        return []
    indices = [index for index, row in enumerate(rows) if row["class"] == most_frequent[0][0]]
    points = np.array(vectors)[indices]
    if method == "umap":
        from umap import UMAP

        coordinates = UMAP(n_neighbors=min(15, len(points) - 1), random_state=0, n_jobs=1).fit_transform(points)
    else:
        centred = points - points.mean(0)
        coordinates = centred @ np.linalg.svd(centred, full_matrices=False).Vh[:2].T
    return [rows[index] | {"x": float(x), "y": float(y)} for index, (x, y) in zip(indices, coordinates)]
