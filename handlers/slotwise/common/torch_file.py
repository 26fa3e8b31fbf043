"""Reads what `torch.save` wrote, without torch and without running anything that the file names."""

import io
import math
import pickle
import pickletools
import zipfile
from collections import OrderedDict
from typing import IO, Any

import numpy as np

from slotwise.common.tensors import STORAGE, Tensor

_DTYPES = {
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "IntStorage": "int32",
    "LongStorage": "int64",
}


class ForeignContentError(ValueError):
    """The file holds something other than plain dense tensors."""


def _view(storage: Tensor, offset: int, shape: Any, strides: Any, *_: object) -> Tensor:
    size = storage.array.size
    if not all(type(n) is int and n >= 0 for n in (offset, *shape, *strides)):
        raise ValueError("a tensor has a negative size")
    if math.prod(shape) > size:
        raise ValueError("a tensor is larger than its data")
    item = storage.array.itemsize
    # The ndarray constructor refuses a view that reaches past its buffer.
    array = np.ndarray(
        shape, storage.array.dtype, storage.array, offset * item, [n * item for n in strides]
    )
    return Tensor(array, storage.dtype)


class _Reader(pickle.Unpickler):
    def __init__(self, script: bytes, archive: zipfile.ZipFile, folder: str) -> None:
        super().__init__(io.BytesIO(script))
        self._archive, self._folder = archive, folder
        self._storages: dict[str, bytes] = {}

    def find_class(self, module: str, name: str) -> Any:
        # Fresh wrappers, since a pickle can set attributes on whatever it is handed.
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _view(*arguments)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if (module, name) == ("collections", "OrderedDict"):
            return lambda: OrderedDict()
        if module == "torch" and name in _DTYPES:
            return _DTYPES[name]
        raise ForeignContentError(f"it holds {module}.{name}, which is not a plain dense tensor")

    def persistent_load(self, pid: Any) -> Tensor:
        _, dtype, key, *_ = pid
        if key not in self._storages:
            self._storages[key] = self._archive.read(f"{self._folder}/data/{key}")
        return Tensor(np.frombuffer(self._storages[key], STORAGE[dtype]), dtype)


def load(file: IO[bytes], most_bytes: int, most_script_bytes: int) -> Any:
    """Return the saved object with a Tensor for each tensor, or raise ValueError."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            if sum(member.file_size for member in members) > most_bytes:
                raise ValueError(f"it unpacks to more than {most_bytes} bytes")
            index = next(member for member in members if member.filename.endswith("/data.pkl"))
            if index.file_size > most_script_bytes:
                raise ValueError("it holds far more than tensors")
            script = archive.read(index)
            for opcode, argument, _ in pickletools.genops(script):
                # A huge memo index alone makes the unpickler allocate gigabytes.
                if opcode.name.endswith("PUT") and int(argument or 0) > len(script):
                    raise ValueError("its index is damaged")
            return _Reader(script, archive, index.filename.rpartition("/")[0]).load()
    except ValueError:
        raise
    except Exception as error:
        raise ValueError(f"it is not a torch.save archive ({type(error).__name__})") from None
