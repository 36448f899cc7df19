"""Options of sessions and runs. Those that only steer ONNX Runtime's speed or its log have no effect."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NoReturn

from kernlet.core.errors import UnsupportedError

# These say where a model or its weights come from.
_REFUSED_ENTRIES = ("session.model_external_initializers_file_folder_path", "ep.context_file_path")


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def refuse(option: str) -> NoReturn:
    raise UnsupportedError(f"Kernlet cannot honour {option}, without which results would differ")


def _refusing(name: str) -> Callable[..., NoReturn]:
    return lambda *arguments, **keywords: refuse(name)


@dataclass(eq=False)
class SessionOptions:
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    entries: dict[str, str] = field(default_factory=dict, init=False)
    fixed_sizes: dict[str, int] = field(default_factory=dict, init=False)

    add_initializer = _refusing("add_initializer")
    add_external_initializers = _refusing("add_external_initializers")
    add_external_initializers_from_files_in_memory = _refusing("external initializers in memory")
    add_free_dimension_override_by_denotation = _refusing("add_free_dimension_override_by_denotation")
    register_custom_ops_library = _refusing("register_custom_ops_library")

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self.fixed_sizes[name] = size

    def add_session_config_entry(self, key: str, value: str) -> None:
        if key in _REFUSED_ENTRIES:
            refuse(key)
        self.entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self.entries, key)


@dataclass(eq=False)
class RunOptions:
    terminate: bool = False  # is looked at before a run, and not during one
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    entries: dict[str, str] = field(default_factory=dict, init=False)

    add_active_adapter = _refusing("add_active_adapter")

    def add_run_config_entry(self, key: str, value: str) -> None:
        self.entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self.entries, key)


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"got the key {key!r}, expected one of {list(entries)}")
    return entries[key]
