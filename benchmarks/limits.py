from kernlet.measure.limits import peak_operations

__all__ = ["peak_operations"]
