"""Fast matrix products and tensor contractions, on arrays of any layout."""

from meshmul import _threadpoolctl
from meshmul._core import (
    Array,
    Device,
    __version__,
    device_put,
    devices,
    dot,
    dot_general,
    einsum,
    get_num_threads,
    matmul,
    set_num_threads,
    tensordot,
)

__all__ = [
    "Array",
    "Device",
    "__version__",
    "device_put",
    "devices",
    "dot",
    "dot_general",
    "einsum",
    "get_num_threads",
    "matmul",
    "set_num_threads",
    "tensordot",
]

_threadpoolctl.register()
