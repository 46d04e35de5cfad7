"""Compare an adapter's network input and class scores with those of the model's stock library."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sfodkit.adapter import Adapter, StockPipeline
from sfodkit.detector import hooks
from sfodkit.errors import SfodkitError
from sfodkit.inputs import Batch
from sfodkit.runtime.device import is_out_of_memory
from sfodkit.runtime.precision import disable_autocast
from sfodkit.structures import Pixels, Size

IMAGE_SIZE = (53, 107)  # neither square nor a multiple of a stride, so the image is both resized and padded
INPUT_TOLERANCE = 3 / 255  # of the input's value range: implementations of one resampling filter round differently
SCORE_RTOL, SCORE_ATOL = 0.02, 1e-4


class _InputCaptured(BaseException):
    """Stops a forward pass. It is not an `Exception`, so that a model's own handlers do not catch it."""


def check_parity(adapter: Adapter) -> None:
    """Raise `SfodkitError` if `adapter` and its stock pipeline disagree on a generated image.

    The inputs are compared at the model's own resolution, without running the network. The scores are compared at
    `StockPipeline.score_size`, where both sides get the same tensor on the same device and so use the same kernels.
    """
    with hooks.use_eval_mode(adapter), torch.no_grad(), adapter.open_stock_pipeline() as stock:
        if stock is not None:
            with disable_autocast(adapter.device):
                _compare_inputs(adapter, stock)
                _compare_scores(adapter, stock)


def capture_inputs(module: nn.Module, run_model: Callable[[], object]) -> list[Tensor]:
    """Call `run_model` up to the call of `module`, and return the tensor arguments of that call."""
    inputs: list[Tensor] = []

    def stop_forward(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs.extend(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        raise _InputCaptured

    with module.register_forward_pre_hook(stop_forward, prepend=True, with_kwargs=True), suppress(_InputCaptured):
        run_model()
    return inputs


def scatter_scores(labels: Tensor, scores: Tensor, class_count: int) -> Tensor:
    """Convert the `labels` [N] and `scores` [N] of detections to [N, `class_count`], with 0 for the other classes."""
    return functional.one_hot(labels.long(), class_count) * scores[:, None]


def generate_image(size: Size) -> Pixels:
    """Return fixed RGB noise, which changes under any other resampling filter, channel order or normalisation."""
    return np.random.default_rng(0).integers(0, 256, (*size, 3), dtype=np.uint8)


def _compare_inputs(adapter: Adapter, stock: StockPipeline) -> None:
    image = generate_image(IMAGE_SIZE)
    with _fork_rng(adapter.device):
        actual_inputs = capture_inputs(stock.input_module, lambda: adapter.candidates(adapter.preprocess([image])))
    with _fork_rng(adapter.device), report_stock_errors(stock.preprocessor_name):
        expected_inputs = stock.preprocess(image)
    for index, expected in enumerate(expected_inputs):
        if mismatch := _describe_mismatch(actual_inputs[index].float().cpu(), expected.float().cpu()):
            raise SfodkitError(
                f"cannot reproduce {stock.preprocessor_name} of this {adapter.facts.arch} model: for an image of "
                f"height {IMAGE_SIZE[0]} and width {IMAGE_SIZE[1]}, {'the mask' if index else 'the input'} {mismatch}"
            )


def _describe_mismatch(actual: Tensor, expected: Tensor) -> str | None:
    if actual.shape != expected.shape:
        return f"has shape {list(actual.shape)}, expected {list(expected.shape)} (resizing or padding differs)"
    tolerance, error = INPUT_TOLERANCE * (expected.max() - expected.min()), (actual - expected).abs().max()
    if error <= tolerance:
        return None
    if (actual.flip(1) - expected).abs().max() <= tolerance:
        return "is RGB, expected BGR (the channel order differs)"
    return (
        f"differs by up to {error:.3g}, with mean {actual.mean():.3g} and std {actual.std():.3g}, expected "
        f"{expected.mean():.3g} and {expected.std():.3g} (normalisation, channel order, resampling or padding differs)"
    )


def _compare_scores(adapter: Adapter, stock: StockPipeline) -> None:
    """Each class's maximum score is independent of the order of tied candidates, and NMS never suppresses it."""
    size = adapter.facts.input.round_up(stock.score_size)
    batch = Batch.from_uint8(torch.from_numpy(generate_image((size, size)))[None]).to(adapter.device)
    with _fork_rng(adapter.device):
        pixels, *_ = capture_inputs(stock.input_module, lambda: adapter.candidates(batch))
    with _fork_rng(adapter.device):
        actual = _get_max_scores(adapter.candidates(batch)[0].scores)
    with _fork_rng(adapter.device), report_stock_errors("the model's forward pass"):
        expected = _get_max_scores(stock.compute_scores(pixels))
    mismatched = ((expected > 0) & ~torch.isclose(actual, expected, SCORE_RTOL, SCORE_ATOL)).nonzero()[:, 0].tolist()
    if mismatched:
        label = mismatched[0]
        raise SfodkitError(
            f"cannot reproduce the scores of this {adapter.facts.arch} model: on a generated image, the maximum score "
            f"of label {label} is {actual[label]:.4g}, expected {expected[label]:.4g} from the model's forward "
            "pass; a model with a modified head or postprocessing needs its own Adapter subclass"
        )


def _get_max_scores(scores: Tensor) -> Tensor:
    """Reduce `scores` [N, K] to [K]. N may be 0."""
    return functional.pad(scores.float().cpu().nan_to_num(), (0, 0, 0, 1)).amax(0)


def _fork_rng(device: torch.device) -> AbstractContextManager[None]:
    """Restore the RNG state afterwards, which also gives a stochastic model the same samples in every pass."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


@contextmanager
def report_stock_errors(stage: str) -> Iterator[None]:
    """Convert an exception from the user's model into a `SfodkitError` that names `stage`."""
    try:
        yield
    except Exception as error:  # a replaced transform or forward method can raise anything
        if is_out_of_memory(error):
            raise
        raise SfodkitError(f"{stage} failed on a generated image ({type(error).__name__}: {error})") from error
