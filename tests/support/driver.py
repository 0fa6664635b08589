"""A stand-in for NVIDIA's driver library, so that a test can describe any machine."""

import ctypes

_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_NOT_INITIALIZED = 3  # CUDA_ERROR_NOT_INITIALIZED
_STUB_LIBRARY = 34  # CUDA_ERROR_STUB_LIBRARY


def _answer(pointer, value):
    ctypes.cast(pointer, ctypes.POINTER(ctypes.c_int))[0] = value
    return 0


class FakeDriver:
    """`version` is as the driver gives it, such as 12040, and a GPU is a number such as 89."""

    def __init__(self, version, *gpus):
        self.version, self.gpus, self.initialized = version, gpus, False

    def __repr__(self):
        return f"cuda{self.version}-{'+'.join(map(str, self.gpus)) or 'none'}"

    def cuDriverGetVersion(self, result):
        return _answer(result, self.version) if self.version else _STUB_LIBRARY

    def cuInit(self, flags):
        self.initialized = bool(self.gpus)
        return 0 if self.initialized else _NO_DEVICE

    def cuDeviceGetCount(self, result):
        return _answer(result, len(self.gpus)) if self.initialized else _NOT_INITIALIZED

    def cuDeviceGet(self, result, ordinal):
        return _answer(result, ordinal)

    def cuDeviceGetAttribute(self, result, attribute, device):
        major, minor = divmod(self.gpus[device], 10)
        return _answer(result, {75: major, 76: minor}[attribute])


def install_driver(monkeypatch, driver):
    """With None the machine has no driver, even if it really has one."""
    load = ctypes.CDLL

    def load_with_fake(name, *args, **kwargs):
        if name != "libcuda.so.1":
            return load(name, *args, **kwargs)
        if driver is None:
            raise OSError(f"{name}: cannot open shared object file")
        return driver

    monkeypatch.setattr(ctypes, "CDLL", load_with_fake)
