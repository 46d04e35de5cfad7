"""The error message for an OpenCV installation that cannot be imported."""

from collections.abc import Iterator
from contextlib import contextmanager

from sfodkit.errors import SfodkitError


@contextmanager
def explain_opencv_import_error() -> Iterator[None]:
    """Convert an `ImportError` of `cv2` to a `SfodkitError` that names the commands which repair it.

    Ultralytics requires `opencv-python` and albumentations `opencv-python-headless`. pip writes both into `cv2/`, and
    the first needs libGL, which servers and containers lack. Uninstalling only one deletes the files of both.
    """
    try:
        yield
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "cv2":
            raise
        raise SfodkitError(
            f"cannot import OpenCV ({error}); install its headless build with: "
            "pip uninstall -y opencv-python opencv-python-headless && pip install opencv-python-headless"
        ) from None
