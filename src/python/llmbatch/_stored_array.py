"""One dataset of a part, whose chunks are decoded here so that their checksums count.

hdf5plugin's filter hands zstd's error code to HDF5 as if it were the chunk's size. Through it, a
damaged chunk of bytes reads as whatever zstd had written, or had not.
"""

import math
from typing import Any

import h5py
import hdf5plugin  # noqa: F401  (registers the filters that a repacked part may have)
import numpy as np
import zstandard
from numpy.typing import NDArray

_ZSTD_FILTER = 32015
_FILTERS = [h5py.h5z.FILTER_SHUFFLE, _ZSTD_FILTER]


class StoredArray:
    """It lasts as long as its file is open, and keeps the last chunk. Damage is a ValueError."""

    def __init__(self, file: h5py.File, name: str) -> None:
        self._name = name
        self._dataset = h5py.h5d.open(file.id, name.encode())
        self._dtype: np.dtype[Any] = self._dataset.dtype
        self._length, *self._item_shape = self._dataset.shape
        self.item_bytes: int = self._dtype.itemsize * math.prod(self._item_shape)

        creation = self._dataset.get_create_plist()
        filters = [creation.get_filter(i)[0] for i in range(creation.get_nfilters())]
        chunk = creation.get_chunk() if filters == _FILTERS else (0,)
        self._chunk_items: int = chunk[0]
        self._is_repacked = filters != _FILTERS or list(chunk[1:]) != self._item_shape
        self._decompressor = zstandard.ZstdDecompressor()
        self._chunk_start = -1
        self._planes = np.empty((0, 0), np.uint8)

    def whole(self) -> NDArray[Any]:
        return self.read(0, self._length)

    def read(self, first: int, end: int) -> NDArray[Any]:
        """A new array of the items from `first` up to `end`."""
        if not 0 <= first <= end <= self._length:
            raise ValueError(f"{self._name} has {self._length} items, and none up to {end}")
        if self._is_repacked:  # as by h5repack, for a tool without zstd
            return np.asarray(h5py.Dataset(self._dataset)[first:end])
        items = np.empty((end - first, *self._item_shape), self._dtype)
        elements = items.reshape(-1).view(np.uint8).reshape(-1, self._dtype.itemsize)
        width = self.item_bytes // self._dtype.itemsize
        at = first
        while at < end:
            skipped = at % self._chunk_items
            count = min(self._chunk_items - skipped, end - at)
            planes = self._decoded(at - skipped)[:, skipped * width : (skipped + count) * width]
            filled = elements[(at - first) * width : (at - first + count) * width]
            for byte, plane in enumerate(planes):  # several times as fast as one transposed copy
                filled[:, byte] = plane
            at += count
        return items

    def _decoded(self, start: int) -> NDArray[np.uint8]:
        """The chunk as it was shuffled: a plane for each byte of an element."""
        if start != self._chunk_start:
            offset = (start, *(0 for _ in self._item_shape))
            skipped_filters, frame = self._dataset.read_direct_chunk(offset)
            damaged = f"{self._name}, chunk {start // self._chunk_items} is damaged"
            try:
                size = zstandard.frame_content_size(frame)
                if skipped_filters or size != self._chunk_items * self.item_bytes:
                    raise ValueError(f"{damaged}: not a zstd frame of the chunk's size")
                content = self._decompressor.decompress(frame, allow_extra_data=False)
            except zstandard.ZstdError as error:
                raise ValueError(f"{damaged}: {error}") from error
            self._planes = np.frombuffer(content, np.uint8).reshape(self._dtype.itemsize, -1)
            self._chunk_start = start
        return self._planes
