"""Reads the teacher's distributions that llmbatch stores, and trains students on them."""

from ._dataset import Dataset
from ._errors import DataError

__version__ = "0.1.0"
__all__ = ["DataError", "Dataset"]
