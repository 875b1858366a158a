"""Changes a part as only a faulty writer could."""

import ctypes
import importlib
from contextlib import contextmanager

from support.harness import BUILD, h5py


@contextmanager
def edited_part(path):
    """The part, open for writing through our own filter, so that the checksums stay right."""
    plugin = ctypes.CDLL(str(BUILD / "plugin/libh5zstd.so"))
    plugin.H5PLget_plugin_info.restype = ctypes.c_void_p
    h5py.h5z.register_filter(plugin.H5PLget_plugin_info())
    try:
        with h5py.File(path, "r+") as part:
            yield part
    finally:
        importlib.import_module("hdf5plugin").register("zstd", force=True)
