"""Kernlet's errors under the names that programs catch from `onnxruntime.capi`."""

from kernlet.core.errors import DeviceError, Error, ModelError, UnsupportedError, ValidationError

Fail = RuntimeException = Error
InvalidArgument = ValidationError
InvalidGraph = InvalidProtobuf = NoModel = NoSuchFile = ModelError
NotImplemented = UnsupportedError
EngineError = EPFail = DeviceError
