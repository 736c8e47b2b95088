"""Lets threadpoolctl, where it is installed, see and limit our threads."""

from meshmul._core import __version__


def register() -> None:
    try:
        from threadpoolctl import LibController
        from threadpoolctl import register as register_controller
    except ImportError:
        return

    class Controller(LibController):  # type: ignore[misc]
        # Programs that limit their BLAS mean their matrix products.
        user_api = "blas"
        internal_api = "meshmul"
        filename_prefixes = ("libmeshmul.so",)
        check_symbols = ("meshmul_get_num_threads",)

        def get_num_threads(self) -> int:
            return int(self.dynlib.meshmul_get_num_threads())

        def set_num_threads(self, num_threads: int) -> None:
            self.dynlib.meshmul_set_num_threads(num_threads)

        def get_version(self) -> str:
            return __version__

    register_controller(Controller)
