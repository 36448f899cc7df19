from kernlet import litert
from kernlet.stand_ins import register

__version__ = "2.4.1"  # of the interface
register({"ai_edge_litert.interpreter": litert})
