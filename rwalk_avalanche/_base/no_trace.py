"""Contexts for extra work that must leave no trace in a model or in random states."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import nn

from .parameters import loaded_classes, unwrap

_CPU = torch.device("cpu")


def random_states(device: torch.device = _CPU) -> list[Any]:
    """Read the random states of Python, NumPy and torch, and that of ``device``."""
    states = [random.getstate(), np.random.get_state(), torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return states


def set_random_states(states: list[Any], device: torch.device = _CPU) -> None:
    """Restore what :func:`random_states` returned."""
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states[3], device)


@contextmanager
def own_randomness(
    seed: int | None = None, device: torch.device = _CPU
) -> Iterator[None]:
    """Keep the block's draws, from ``seed`` if given, from affecting later ones."""
    states = random_states(device)
    try:
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
            # torch.manual_seed would seed every device too.
            torch.default_generator.manual_seed(seed)
        yield
    finally:
        set_random_states(states, device)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Do as :func:`own_randomness`, for work that may use any device."""
    devices = [
        torch.device(kind, index)
        for kind in ("cuda", "mps", "xpu")
        if torch.get_device_module(kind).is_available()
        for index in range(torch.get_device_module(kind).device_count())
    ]
    with ExitStack() as stack:
        for device in (_CPU, *devices):
            stack.enter_context(own_randomness(seed, device))
        torch.manual_seed(seed)
        yield


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[nn.Module]:
    """Give the bare model in eval mode, uncompiled, so that hooks added to it run.

    Afterwards each module has the mode, attributes and buffers that it had before.
    """
    modules = list(model.modules())
    modes = [module.training for module in modules]
    containers: list[Any] = [vars(module) for module in modules]
    containers += [
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, (dict, list))
    ]
    contents = [copy(container) for container in containers]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        with torch.compiler.set_stance("force_eager"), own_randomness():
            yield unwrap(model).eval()
    finally:
        for container, content in zip(containers, contents):
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(
                content
            )
        for buffer, values in buffers:
            buffer.data.copy_(values)
        for module, mode in zip(modules, modes):
            module.training = mode


def use_training_heads(model: nn.Module) -> None:
    """Pass over heads that only predict. Call it inside :func:`evaluation_mode`.

    Avalanche's ``TrainEvalModel`` has such a head, by the nearest mean or FeCAM. The
    loss, and so the Fisher and the exemplars, are those of its other one.
    """
    kinds = loaded_classes("avalanche.models.dynamic_modules", "TrainEvalModel")
    for module in model.modules():
        if isinstance(module, kinds):
            module.training = True
