"""Exceptions for invalid user input, and helpers that format their messages."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class SfodkitError(Exception):
    """Invalid input. The message names the cause, and the command line prints it without a traceback."""


class UnreadableImage(SfodkitError):
    """An image is corrupt or too large to decode."""


class NoLabels(SfodkitError):
    """A dataset has no label files. It can still be used for adaptation."""


class CollapseError(SfodkitError):
    """The method's result is far worse than the source model, and was not saved as adapted.pt."""


def build_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> SfodkitError:
    """Return the error for a `name` that is not in `valid_names`, with the closest match as a suggestion."""
    choices = sorted(valid_names)
    matches = get_close_matches(name, choices, n=1)
    hint = f"did you mean '{matches[0]}'?" if matches else f"choose from: {', '.join(choices) or 'none'}"
    return SfodkitError(f"unknown {kind} '{name}'; {hint}")


def format_names(names: Iterable[object], limit: int = 8) -> str:
    """Return the first `limit` of `names` joined by commas, followed by the count of the remainder."""
    strings = [str(name) for name in names]
    suffix = f" and {len(strings) - limit} more" if len(strings) > limit else ""
    return ", ".join(strings[:limit]) + suffix


def require_package(package: str, required_by: object) -> None:
    """Raise `SfodkitError` if `package`, which belongs to the extra "transformers", is not installed."""
    if not find_spec(package):
        raise SfodkitError(f"{required_by} needs the {package} package, which the extra 'transformers' installs")
