"""Fast matrix products and tensor contractions, on arrays of any layout."""

from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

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


def _restore_array(values: "ArrayLike") -> Array:
    """Stored pickles name this function, so it keeps its name and its meaning."""
    return device_put(values)


_threadpoolctl.register()
