from . import ir as ir, sizes as sizes
from .compiler import compile as compile, lower as lower, read as read
from .dtypes import (
    ALIGNMENT as ALIGNMENT,
    Array as Array,
    DType as DType,
    Shape as Shape,
    aligned as aligned,
    aligned_empty as aligned_empty,
    ceil_div as ceil_div,
)
from .errors import (
    DeviceError as DeviceError,
    Error as Error,
    FileError as FileError,
    InputError as InputError,
    KernelRejectedError as KernelRejectedError,
    ModelError as ModelError,
    PluginError as PluginError,
    ScheduleError as ScheduleError,
    ShapeError as ShapeError,
    TargetError as TargetError,
    suggest as suggest,
)
from .forking import Lock as Lock, after_fork as after_fork, hold_during_fork as hold_during_fork
from .graph import ops as ops
from .graph.compute import (
    Compute as Compute,
    Procedure as Procedure,
    Reduction as Reduction,
    ReductionKind as ReductionKind,
    Stage as Stage,
    Table as Table,
    is_constant as is_constant,
    strides_of as strides_of,
)
from .graph.evaluator import Evaluator as Evaluator
from .graph.graph import Graph as Graph, Rule as Rule
from .graph.measures import measured as measured, sizes_in as sizes_in
from .graph.passes import Group as Group, fuse as fuse, scalar as scalar
from .graph.tracing import (
    Argument as Argument,
    Loop as Loop,
    Sized as Sized,
    Trace as Trace,
    Traceable as Traceable,
)
from .graph.values import (
    Op as Op,
    Role as Role,
    Value as Value,
    constant as constant,
    evaluate as evaluate,
    op as op,
    topological as topological,
)
from .history import History as History
from .lowering import default_schedule as default_schedule, records as records
from .lowering.dispatcher import (
    Candidate as Candidate,
    Choice as Choice,
    Selection as Selection,
    build_kernels as build_kernels,
    candidates as candidates,
    dispatch as dispatch,
)
from .lowering.pipeline import Chooser as Chooser, Lowering as Lowering, optimize as optimize
from .lowering.placement import Placement as Placement
from .lowering.strategy import (
    ANY_OP as ANY_OP,
    Config as Config,
    Schedule as Schedule,
    Strategy as Strategy,
    schedule as schedule,
)
from .lowering.workload import Workload as Workload
from .machine import Dma as Dma, Machine as Machine, MatrixUnit as MatrixUnit
from .plugins.backend import (
    Codegen as Codegen,
    Device as Device,
    Executable as Executable,
    Frontend as Frontend,
    Pass as Pass,
    Precision as Precision,
)
from .plugins.hooks import API as API, OLDEST_API as OLDEST_API, hookimpl as hookimpl
from .plugins.kinds import (
    KnownTarget as KnownTarget,
    Options as Options,
    TargetKind as TargetKind,
    Words as Words,
)
from .plugins.offload import (
    AcceleratorOptions as AcceleratorOptions,
    Offer as Offer,
    Offload as Offload,
    RefusedError as RefusedError,
    host_of as host_of,
)
from .plugins.registry import Plugin as Plugin, Registry as Registry, targets as targets
from .plugins.target import Target as Target, TargetLike as TargetLike
from .runtime.cache import (
    cache_dir as cache_dir,
    cache_folder as cache_folder,
    recall as recall,
    remember as remember,
)
from .runtime.constants import allocate_constants as allocate_constants, constant_offsets as constant_offsets
from .runtime.cores import usable_cores as usable_cores
from .runtime.dynamic import DynamicModule as DynamicModule
from .runtime.files import replacing as replacing, spare as spare
from .runtime.loading import load as load
from .runtime.module import Module as Module
from .runtime.program import (
    Artifact as Artifact,
    Fate as Fate,
    GroupReport as GroupReport,
    Plan as Plan,
    Program as Program,
    Ref as Ref,
    Region as Region,
    Report as Report,
    Step as Step,
    TensorSpec as TensorSpec,
)
from .runtime.routes import Parameter as Parameter
from .runtime.sessions import Session as Session
from .runtime.storage import read_module as read_module, read_program as read_program
from .sizes import (
    FreeSizeError as FreeSizeError,
    Size as Size,
    bound as bound,
    bounds as bounds,
    greatest as greatest,
    is_free as is_free,
    least as least,
)
