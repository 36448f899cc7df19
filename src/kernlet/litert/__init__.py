"""LiteRT's and tflite_runtime's Python interface, served by Kernlet."""

from kernlet.litert.interpreter import Delegate, Interpreter, OpResolverType, SignatureRunner, load_delegate

__all__ = ["Delegate", "Interpreter", "OpResolverType", "SignatureRunner", "load_delegate"]
