"""Every private or experimental name of torch that autopar imports.

One that is gone fails here, at once. Those that could fail silently are tried at first use:
capture's patches in `patch_check`, fused Adam's fields in `update`, and dict versions.
"""

import logging
import os
import shutil
import sysconfig
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import _C as C
from torch import _assert_async as assert_async
from torch import _check as assume
from torch import _check_tensor_all as check_tensor_all
from torch import _neg_view as neg_view
from torch._C import DisableTorchFunction, DisableTorchFunctionSubclass, DispatchKey
from torch._C import _DisableAutocast as DisableAutocast
from torch._C import _DisableTorchDispatch as DisableTorchDispatch
from torch._C import _dispatch_has_kernel as has_kernel
from torch._C import _swap_tensor_impl as swap_tensor_impl
from torch._C import _will_engine_execute_node as will_run_backward
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import (
    FakeTensor,
    FakeTensorMode,
    in_kernel_invocation_manager,
    is_fake,
)
from torch.autograd.function import _SingleLevelFunction as SingleLevelFunction
from torch.distributed.distributed_c10d import _abort_process_group as abort_process_group
from torch.distributed.distributed_c10d import _get_default_store as default_store
from torch.distributions.transforms import _InverseTransform as InverseTransform
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    statically_known_true,
)
from torch.nn.attention import _cur_sdpa_kernel_backends as allowed_sdpa_kernels
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes
from torch.utils._python_dispatch import _get_current_dispatch_mode as current_mode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as current_modes
from torch.utils._sympy.printers import PythonPrinter

BASE_DATA: Any = vars(C.TensorBase)["data"]
make_wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass
NO_TORCH_FUNCTION: Any = C._disabled_torch_function_impl

if torch.__version__.split(".")[:2] not in (["2", "11"], ["2", "12"], ["2", "13"]):
    warnings.warn(
        f"autopar was tested with torch 2.11 to 2.13, not {torch.__version__}. "
        "Check a plan with autopar verify before a long run.",
        stacklevel=2,
    )


def without_key(key: DispatchKey) -> Any:
    return C._ExcludeDispatchKeyGuard(C.DispatchKeySet(key))


def count_users(memory: torch.UntypedStorage) -> int:
    """The tensors over it, and this object."""
    return C._storage_Use_Count(memory._cdata)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return result


def quiet_fake_tensors() -> Any:
    """They log a traceback for each error that they raise."""
    return mock.patch.object(logging.getLogger(FakeTensor.__module__), "disabled", True)


# These take torch up to a second to import.
def constant_source(name: str) -> Any:
    from torch._dynamo.source import ConstantSource

    return ConstantSource(name)


def fake_store() -> Any:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    return FakeStore()


def storage_info() -> Any:
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo


def compiler_error() -> type[Exception]:
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException


def has_compiler(device_type: str) -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch._inductor.exc import InvalidCxxCompiler
    from torch.utils._triton import has_triton

    folders = (sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY") or "")
    if not any(Path(folder, "Python.h").exists() for folder in folders):
        return False
    if device_type == "cuda":  # Triton builds its launchers in C.
        return has_triton() and any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    try:
        return bool(get_cpp_compiler())
    except InvalidCxxCompiler:
        return False
