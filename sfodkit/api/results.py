"""The return value of `adapt` and `train`."""

from dataclasses import dataclass, field
from pathlib import Path

from tabulate import tabulate

from sfodkit.adapter import Adapter
from sfodkit.metrics import Scores
from sfodkit.report.run import build_score_rows


@dataclass(frozen=True, repr=False)
class Result:
    """The return value of `adapt` and `train`. `str(result)` is the text that the command line prints.

    Attributes:
        adapter: The resulting detector.
        folder: The run directory.
        weights: The path of `adapter`'s checkpoint in that directory.
        summary: A short description of what the run did and why.
        before: The source model's scores, if `adapt` was called with `val`.
        after: The resulting detector's scores, if `val` was passed.
        skipped: The error message of each unreadable image.
        changed: False if `adapter` has the input model's weights, class ids and input size.
        trained: False if the source model's weights were kept because no candidate improved on them.
        verdict: The interpretation of the result, with its uncertainty.
        next_command: The suggested next command.
    """

    adapter: Adapter
    folder: Path
    weights: Path
    summary: str
    before: Scores | None = None
    after: Scores | None = None
    skipped: tuple[str, ...] = ()
    changed: bool = field(default=True, kw_only=True)
    trained: bool = field(default=True, kw_only=True)
    verdict: str = field(default="", kw_only=True)
    next_command: str = field(default="", kw_only=True)

    def __repr__(self) -> str:
        scores_by_stage = {"before": self.before, "after": self.after}
        scores = "".join(f", map50_{stage}={scores.map50:.3f}" for stage, scores in scores_by_stage.items() if scores)
        return f"Result(changed={self.changed}, weights={str(self.weights)!r}{scores})"

    def __str__(self) -> str:
        lines = [self.summary]
        if self.after:
            scores_by_stage = {
                "before": self.before and self.before.to_dict(),
                "after": self.after.to_dict(),
                "trained": self.trained,
            }
            lines += [
                tabulate(build_score_rows(scores_by_stage), "keys", floatfmt=".1f", disable_numparse=[0]),
                self.after.format_scope(),
            ]
            lines += self.after.format_unscored_classes()
        if self.skipped:
            lines.append(f"Skipped {len(self.skipped)} unreadable image(s), listed in results.json.")
        files = f"Weights: {self.weights}", f"Report: {self.folder / 'report.html'}"
        return "\n".join([*lines, self.verdict, *files, f"Next: {self.next_command}"])
