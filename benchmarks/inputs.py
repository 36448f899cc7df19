from kernlet.measure.inputs import random_inputs

__all__ = ["random_inputs"]
