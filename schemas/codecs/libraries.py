"""The libraries of the extra `formats`: importing them, and what becomes of their errors, warnings and logs."""

import importlib
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from tensorops.schemas.errors import InvalidRequest, InvalidTensor, LimitExceeded, TensorOpsError

_LIBRARIES = ("PIL", "h5netcdf", "h5py", "imagecodecs", "pyarrow", "scipy", "tifffile")
_LONGEST_REASON = 160


def import_with_extra(module: str, title: str) -> ModuleType:
    """Imports a module that needs the extra, to read or write the format with that title."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] not in _LIBRARIES:
            raise
    raise InvalidRequest(
        f'{title} files need an extra that is not installed; in a checkout, run: pip install ".[formats]"'
    )


@contextmanager
def library_errors(title: str) -> Iterator[None]:
    """Reports whatever a library raises as a fault of the file. Its warnings and logs are dropped."""
    warnings.filterwarnings("ignore", module=rf"({'|'.join(_LIBRARIES)}|tensorops\.schemas\.codecs)\b")
    try:
        yield
    except TensorOpsError:
        raise
    except MemoryError:
        raise LimitExceeded(f"the {title} file is damaged, or too large for memory") from None
    except Exception as error:
        reason = ascii(str(error)[:_LONGEST_REASON] or type(error).__name__)[1:-1]
        raise InvalidTensor(f"the {title} file is damaged or cut short ({reason})") from None


for _log in map(logging.getLogger, _LIBRARIES):
    _log.addHandler(logging.NullHandler())
    _log.propagate = False
