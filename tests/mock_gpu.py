"""A mock GPU. Tensors stay on the CPU, and a tag on their storage marks those that would be on the device."""

import sys
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

HOST_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose", "__contains__"}
DATA_DEPENDENT_SHAPES = {"nonzero", "unique", "masked_select", "bincount", "argwhere", "repeat_interleave", "nms"}
TENSOR_CONSTRUCTORS = {"tensor", "as_tensor", "new_tensor"}
CROSS_DEVICE_OPERATORS = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "is_set_to"}
INDEXING = {"__getitem__", "__setitem__"}
OPERATOR_MODULES = (
    __name__,
    "torch._",
    "torch.functional",
    "torch.nn.functional",
    "torch.overrides",
    "torchvision.ops",
)
PACKAGE_DIRECTORIES = tuple(str(Path(__file__).parents[1] / name) for name in ("sfodkit", "adapters"))


def is_tagged(tensor):
    return getattr(tensor.untyped_storage(), "on_mock_gpu", False)


def collect_tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for part in value if not isinstance(part, int | float) for tensor in collect_tensors(part)]
    return [value] if isinstance(value, Tensor) else []


def tag_tensors(values):
    for tensor in collect_tensors(values):
        tensor.untyped_storage().on_mock_gpu = True
    return values


class MockGpu(TorchFunctionMode):
    """Raises the errors that the device would. `synchronisations` counts host synchronisations by source line."""

    def __init__(self, kind, memory=8 << 30):
        super().__init__()
        self.device, self.memory, self.synchronisations, self.shapes = torch.device(kind, 0), memory, Counter(), set()

    def install(self, patch):
        """Patch torch's hardware queries. Autocast is disabled, so everything runs in fp32."""
        module, real_autocast = getattr(torch, self.device.type), torch.autocast
        patch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(self.device.type))
        patch.setattr(torch.accelerator, "device_count", lambda: 1)
        patch.setattr(
            torch.random, "fork_rng", lambda *_, fork=torch.random.fork_rng, **__: fork([], device_type="cuda")
        )
        patch.setattr(torch, "autocast", lambda *_, **__: real_autocast("cpu", enabled=False))
        patch.setattr(torch.accelerator, "current_stream", lambda: SimpleNamespace(is_capturing=lambda: False))
        patch.setattr(module, "manual_seed", lambda _: None)
        patch.setattr(torch.mps, "recommended_max_memory", lambda: self.memory)
        patch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=self.memory))
        patch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
        patch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
        patch.setattr(torch.cuda, "_lazy_init", nullcontext)
        patch.setattr(Tensor, "pin_memory", Tensor.clone)  # worker threads are outside the mode

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            return self._get_attribute(function.__self__.__name__, function, args[0])
        if name in ("to", "type_as", "cpu"):
            return self._transfer(*args, *["cpu"] * (name == "cpu"), **kwargs)
        tensors = collect_tensors([*args, *kwargs.values()])
        on_device = any(map(is_tagged, tensors))
        if on_device:
            self._check_operands(name, args, tensors)
        if (requested_device := kwargs.get("device")) is not None:
            on_device, kwargs["device"] = (
                self._is_gpu(requested_device),
                "cpu" if self._is_gpu(requested_device) else requested_device,
            )
        if on_device and name in TENSOR_CONSTRUCTORS and not isinstance(args[-1], Tensor):
            self._record_synchronisation()
        result = function(*args, **kwargs)
        if not on_device or name in CROSS_DEVICE_OPERATORS:
            return result
        for tensor in collect_tensors(result):
            self._place_on_device(tensor)
            self.shapes.add((name, tuple(tensor.shape)))
        return result

    def _get_attribute(self, name, getter, tensor):
        if not is_tagged(tensor):
            return getter(tensor)
        overrides = {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}
        # A gradient is on its weight's device.
        return overrides[name] if name in overrides else tag_tensors(getter(tensor))

    def _transfer(self, tensor, *args, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = (self.device if is_tagged(args[0]) else "cpu", args[0].dtype, *args[1:])
        copy, memory_format = kwargs.pop("copy", False), kwargs.pop("memory_format", torch.preserve_format)
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        on_device = is_tagged(tensor) if device is None else self._is_gpu(device)
        is_transfer = on_device != is_tagged(tensor)
        assert not (is_transfer and non_blocking and not (on_device and self.device.type == "cuda")), (
            "a non-blocking copy may be read before it completes"
        )
        if is_transfer and not non_blocking:
            self._record_synchronisation()
        result = tensor.to(dtype=dtype or tensor.dtype, copy=copy or is_transfer, memory_format=memory_format)
        return self._place_on_device(result) if on_device else result

    def _check_operands(self, name, args, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError(f"cannot convert a {self.device} tensor to numpy")
        indices = collect_tensors(args[1]) if name in INDEXING else []
        allowed_on_host = indices if name in INDEXING and is_tagged(args[0]) else []
        host_tensors = [
            tensor
            for tensor in tensors
            if tensor.ndim and not is_tagged(tensor) and not any(tensor is index for index in allowed_on_host)
        ]
        if host_tensors and name not in CROSS_DEVICE_OPERATORS and not (name == "__setitem__" and is_tagged(args[0])):
            raise RuntimeError(f"{name} got tensors on {self.device} and on the CPU")
        has_dynamic_index = any(index.dtype == torch.bool or not is_tagged(index) for index in indices)
        if (
            name in HOST_READS
            or name in DATA_DEPENDENT_SHAPES
            or has_dynamic_index
            or (host_tensors and name in ("copy_", "__setitem__"))
        ):
            self._record_synchronisation()

    def _place_on_device(self, tensor):
        if tensor.dtype == torch.float64 and self.device.type == "mps":
            raise TypeError("MPS has no float64")
        return tag_tensors(tensor)

    def _is_gpu(self, device):
        return torch.device(device).type == self.device.type

    def _record_synchronisation(self):
        """Count a host synchronisation at the operator's caller, unless that is in a detector library."""
        frame = sys._getframe()
        while frame.f_globals["__name__"].startswith(OPERATOR_MODULES):
            frame = frame.f_back
        if frame.f_code.co_filename.startswith(PACKAGE_DIRECTORIES):
            self.synchronisations[f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"] += 1
