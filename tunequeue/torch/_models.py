"""A model that runs on all of a trial's devices, and is still itself."""

import contextlib
import copy
import functools
import inspect
import os
from typing import Any, SupportsIndex, TypeVar, cast

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from tunequeue.errors import OptionError
from tunequeue.torch._ranks import rank_and_count
from tunequeue.trial.context import current

Model = TypeVar("Model", bound=nn.Module)


def wrap_model(model: Model, fp16_compression: bool = False, **ddp_options: Any) -> Model:
    """Move the model to the trial's device, and average its gradients over the ranks.

    What comes back is of the model's own class and shares all its state. `ddp_options` go to DistributedDataParallel.
    """
    if not isinstance(model, nn.Module):
        raise OptionError(f"wrap_model takes a torch.nn.Module, and was given a {type(model).__name__}.")
    if isinstance(model, _Wrapped | DistributedDataParallel | nn.DataParallel):
        raise OptionError("This model is wrapped already. Give wrap_model the bare model, once.")
    try:
        inspect.signature(DistributedDataParallel).bind(model, **ddp_options)
    except TypeError as error:
        raise OptionError(f"wrap_model passes its further options to DistributedDataParallel, which {error}.") from None

    local: nn.Module = model.to(current().device)
    if len(cards := _own_cards()) > 1:
        local = nn.DataParallel(model, device_ids=cards)
    together, guards = None, []
    trained: list[Any] = [weight for weight in model.parameters() if weight.requires_grad]
    if rank_and_count()[1] > 1 and trained:
        _refuse_loose_tensors(model)
        together = DistributedDataParallel(local, **ddp_options)
        if fp16_compression:
            together.register_comm_hook(ddp_options.get("process_group"), fp16_compress_hook)
        guards = [weight.register_post_accumulate_grad_hook(_refuse_bypass) for weight in trained]

    wrapped: Any = object.__new__(_wrapped_class(cast(type, type(model))))
    slots = {"__dict__": vars(model), "_bare": model, "_local": local, "_together": together, "_guards": guards}
    for name, value in slots.items():
        object.__setattr__(wrapped, name, value)
    return cast(Model, wrapped)


def _own_cards() -> list[int]:
    """In a gang, a process also sees the cards of the other ranks on its host."""
    if not current().device.startswith("cuda"):
        return []
    count = len(current().gpus)  # first cards come first, as in policy/gangs.py
    return [current().local_rank + place * int(os.environ.get("LOCAL_WORLD_SIZE", 1)) for place in range(count)]


def _refuse_loose_tensors(model: nn.Module) -> None:
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf:
                raise OptionError(
                    f"The model's {f'{path}.{name}'.lstrip('.')} is trained but is no parameter, so each rank "
                    "would learn its own. Make it a torch.nn.Parameter."
                )


def _refuse_bypass(weight: torch.Tensor) -> None:
    raise OptionError(
        "This loss did not come from a call of the wrapped model, so its gradients are not averaged and the ranks "
        "would train apart. Call what wrap_model returned, as model(...) or as self(...) in its methods."
    )


class _Wrapped:
    """Mixed into the model's class, on an object that shares the model's `__dict__`.

    A wrapper that passed attributes on would bind methods to the bare model, whose `self(x)` averages nothing.
    """

    __slots__ = ("_bare", "_guards", "_local", "_together")
    _bare: nn.Module
    _guards: list[Any]
    _local: nn.Module
    _together: DistributedDataParallel | None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:  # for a method that makes a `type(self)(...)`
        return cls.__bases__[1](*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Without gradients nothing is exchanged, so ranks may evaluate unequally, or on rank 0 alone.
        if self._together is None or not torch.is_grad_enabled():
            return self._local(*args, **kwargs)
        while self._guards:
            self._guards.pop().remove()
        return self._together(*args, **kwargs)

    @property
    def module(self) -> nn.Module:
        """The bare model, as code written for DistributedDataParallel expects."""
        return getattr(self._bare, "module", self._bare)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._together is None else self._together.no_sync()

    def compile(self, *args: Any, **kwargs: Any) -> None:
        self._bare.compile(*args, **kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:  # copies and pickles are of the bare model
        return copy.copy, (self._bare,)


@functools.cache
def _wrapped_class(kind: type[nn.Module]) -> type:
    @functools.wraps(kind.forward)
    def forward(self: _Wrapped, /, *args: Any, **kwargs: Any) -> Any:
        return self(*args, **kwargs)

    return type(kind.__name__, (_Wrapped, kind), {"__module__": kind.__module__, "forward": forward})
