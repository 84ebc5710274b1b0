"""CUDA's rules."""

from __future__ import annotations

from ...dialects.target import Target
from ..nests import Form, Nest
from .splitting import Stages


def schedule(nest: Nest, form: Form, target: Target) -> Stages:
    return [[nest.scheduled(nest.axes, form.kind)]]
