from kernlet import litert
from kernlet.stand_ins import register

__version__ = "2.14.0"  # of the interface
register({"tflite_runtime.interpreter": litert})
