"""Reads the teacher's distributions that llmbatch stores, and trains students on them."""

from importlib import import_module
from typing import TYPE_CHECKING

from ._dataset import Dataset
from ._errors import DataError

__version__ = "0.2.0"
__all__ = [
    "DataError",
    "Dataset",
    "Stream",
    "Teacher",
    "collate",
    "collate_packed",
    "kd_linear_loss",
    "kd_loss",
    "trainer_collate",
    "trainer_loss",
]

if TYPE_CHECKING:
    from ._collate import collate, collate_packed
    from ._linear_loss import kd_linear_loss
    from ._loss import kd_loss
    from ._stream import Stream
    from ._teacher import Teacher
    from ._trainer import trainer_collate, trainer_loss
else:
    # These import PyTorch, which is slow and optional, so they wait until they are asked for.
    _LAZY = {
        "Stream": "._stream",
        "Teacher": "._teacher",
        "collate": "._collate",
        "collate_packed": "._collate",
        "kd_linear_loss": "._linear_loss",
        "kd_loss": "._loss",
        "trainer_collate": "._trainer",
        "trainer_loss": "._trainer",
    }

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return getattr(import_module(_LAZY[name], __name__), name)
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(f"llmbatch.{name} needs PyTorch: {error}") from error
