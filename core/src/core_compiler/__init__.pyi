from . import default_schedule as default_schedule, ir as ir, ops as ops, records as records
from .backend import (
    Codegen as Codegen,
    Device as Device,
    Executable as Executable,
    Frontend as Frontend,
    Pass as Pass,
    Precision as Precision,
)
from .cache import cache_dir as cache_dir, cache_folder as cache_folder
from .compiler import compile as compile, load as load, lower as lower, read as read
from .compute import (
    Compute as Compute,
    Procedure as Procedure,
    Reduction as Reduction,
    ReductionKind as ReductionKind,
    Stage as Stage,
    Table as Table,
    is_constant as is_constant,
    strides_of as strides_of,
)
from .dispatcher import (
    Candidate as Candidate,
    Choice as Choice,
    Selection as Selection,
    build_kernels as build_kernels,
    candidates as candidates,
    dispatch as dispatch,
)
from .dtypes import (
    Array as Array,
    DType as DType,
    Shape as Shape,
    aligned_empty as aligned_empty,
    ceil_div as ceil_div,
)
from .dynamic import DynamicModule as DynamicModule
from .errors import (
    DeviceError as DeviceError,
    Error as Error,
    FileError as FileError,
    InputError as InputError,
    KernelRejectedError as KernelRejectedError,
    ModelError as ModelError,
    PluginError as PluginError,
    ScheduleError as ScheduleError,
    TargetError as TargetError,
    suggest as suggest,
)
from .evaluator import Evaluator as Evaluator
from .graph import (
    Graph as Graph,
    Op as Op,
    Role as Role,
    Rule as Rule,
    Value as Value,
    constant as constant,
    evaluate as evaluate,
    op as op,
    topological as topological,
)
from .hooks import API as API, hookimpl as hookimpl
from .machine import Machine as Machine
from .module import Module as Module
from .passes import Group as Group, fuse as fuse, scalar as scalar
from .pipeline import Chooser as Chooser, Lowering as Lowering, optimize as optimize
from .planning import allocate_constants as allocate_constants, constant_offsets as constant_offsets
from .program import (
    Artifact as Artifact,
    Fate as Fate,
    GroupReport as GroupReport,
    Plan as Plan,
    Program as Program,
    Ref as Ref,
    Report as Report,
    Step as Step,
    TensorSpec as TensorSpec,
)
from .registry import Plugin as Plugin, Registry as Registry, targets as targets
from .storage import read_program as read_program, replacing as replacing
from .strategy import (
    ANY_OP as ANY_OP,
    Config as Config,
    Schedule as Schedule,
    Strategy as Strategy,
    schedule as schedule,
)
from .target import (
    KnownTarget as KnownTarget,
    Options as Options,
    Target as Target,
    TargetKind as TargetKind,
    TargetLike as TargetLike,
    Words as Words,
)
from .tracing import (
    Argument as Argument,
    Loop as Loop,
    Parameter as Parameter,
    Sized as Sized,
    Trace as Trace,
    Traceable as Traceable,
)
from .workload import Workload as Workload
