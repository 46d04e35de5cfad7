"""Context managers that read or modify a network's layers. Each is undone on exit, also after an exception."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sfodkit.runtime.precision import disable_autocast


@contextmanager
def edit_output(module: nn.Module, edit: Callable[[Any], Any]) -> Iterator[None]:
    """Replace the output of `module` by `edit(output)`, unless that is None."""
    with module.register_forward_hook(lambda _module, _inputs, output: edit(output)):
        yield


@contextmanager
def capture_outputs(network: nn.Module, layers: Iterable[str]) -> Iterator[dict[str, Any]]:
    """Yield a dict that holds the latest output of each named layer."""
    outputs: dict[str, Any] = {}
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(edit_output(network.get_submodule(layer), partial(outputs.__setitem__, layer)))
        yield outputs


@contextmanager
def resume_forward(network: nn.Module, layer: str, output: Tensor) -> Iterator[None]:
    """Skip the forward pass of `network` up to and including `layer`, and use `output` as that layer's output.

    The network must be sequential up to `layer`, with its modules registered in execution order.
    """
    replacements: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
    parent = network
    for part in layer.split("."):
        for name, child in parent.named_children():
            if name == part:
                break
            replacements[child] = lambda inputs: inputs
        parent = parent.get_submodule(part)
    replacements[parent] = lambda _inputs: output
    with replace_forwards(replacements):
        yield


def compile_block_forwards(network: nn.Module, layer: str) -> dict[nn.Module, Callable[..., Any]]:
    """Return the compiled `forward` of `layer` and of each of its siblings.

    A network that is compiled as one graph would ignore hooks that are added or removed later.
    """
    blocks = network.get_submodule(layer.rpartition(".")[0]).children()
    return {block: torch.compile(block.forward, dynamic=False) for block in blocks}


@contextmanager
def replace_forwards(replacements: Mapping[Any, Callable[..., Any]], method: str = "forward") -> Iterator[None]:
    """Replace `method` of each module in `replacements` by the function that it maps to."""
    with ExitStack() as stack:
        for module, function in replacements.items():
            stack.enter_context(override_attributes(module, **{method: function}))
        yield


@contextmanager
def override_attributes(owner: object, **values: Any) -> Iterator[None]:
    """Set instance attributes of `owner` within the block. Assignments to them in the block are undone too."""
    attributes = vars(owner)
    previous = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(previous)


@contextmanager
def use_eval_mode(network: nn.Module) -> Iterator[None]:
    """Put `network` in eval mode, and restore each submodule's mode on exit."""
    modes = [(module, module.training) for module in network.modules()]
    try:
        for module, training in modes:
            if training:  # setting an attribute of a module is slow
                module.training = False
        yield
    finally:
        for module, training in modes:
            if module.training != training:
                module.training = training


def select_stage_layers(outputs: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the name of the last feature map in `outputs` at each of the four coarsest resolutions."""
    feature_maps = {name: output for name, output in outputs.items() if isinstance(output, Tensor) and output.ndim == 4}
    return tuple({output.shape[-1]: name for name, output in feature_maps.items()}.values())[-4:]


@contextmanager
def autocast_only(module: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """Apply the current autocast state only to `module`, and cast its outputs to fp32."""
    current_autocast = torch.autocast(
        device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
    )
    forward = current_autocast(module.forward)
    with disable_autocast(device), replace_forwards({module: lambda *args: _cast_to_fp32(forward(*args))}):
        yield


def force_fp32(module: torch.nn.Module, device: torch.device) -> AbstractContextManager[None]:
    """Run `module` in fp32, with its inputs cast to fp32."""
    forward = disable_autocast(device)(module.forward)
    return replace_forwards({module: lambda *args: forward(*_cast_to_fp32(args))})


def _cast_to_fp32(values: Any) -> Any:
    if isinstance(values, list | tuple):
        return type(values)(map(_cast_to_fp32, values))
    return values.float() if isinstance(values, torch.Tensor) and values.is_floating_point() else values
