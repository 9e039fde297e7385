"""Kernels that only a GPU has, from the CPU's, and the rules by which torch picks attention's."""

import functools
import itertools
import warnings
from collections import Counter

import torch
from torch._decomp import decompositions
from torch.nn.attention import SDPBackend, _cur_sdpa_kernel_backends
from torch.optim import optimizer
from torch.utils import _foreach_utils

from pretend_gpu import attention
from pretend_gpu.rules import CALLS, IN_FLIGHT, GpuFault, where
from pretend_gpu.tensor import CPU, OWN_KERNELS, Gpu, OnGpu, aten, copy_, poison, run_on_host

ATTENTION = Counter()  # Calls, by the name of the backend that ran.
_BY_ROW = [torch.nn.functional.ScalingType.RowWise.value]
_LIBRARY = torch.library.Library("aten", "IMPL")
_FACTORIES = (
    aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.arange.start,
    aten.arange.start_step, aten.eye.default, aten.linspace.default,
    aten.triu_indices.default, aten.tril_indices.default, aten.randperm.default,
)  # fmt: skip


def _factory(op, *args, device, **options):
    Gpu.check(device)
    if options.get("pin_memory"):
        raise GpuFault(f"only tensors on the host can be pinned, at {where()}")
    with torch._C._DisableTorchDispatch():
        inner = op(*args, **options | {"device": CPU})
        return OnGpu(poison(inner) if "empty" in str(op) else inner)


def _softmax(op, x, dim, half_to_float):
    return run_on_host(op, x.float() if half_to_float else x, dim, False)


def _softmax_backward(op, grad, output, dim, dtype):
    return run_on_host(op, grad, output, dim, grad.dtype).to(dtype)


def _product(op, *args, **kwargs):
    """Sums in fp32, as tensor cores do. Many CPUs are also far slower in half precision."""
    dtypes = {arg.dtype for arg in args}
    if dtypes not in ({torch.bfloat16}, {torch.float16}):
        return run_on_host(op, *args, **kwargs)
    return run_on_host(op, *args, widened=True, **kwargs)


def _require(op, rules):
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise GpuFault(f"{op} needs {broken[0]}, at {where()}")


def _scaled_product(op, a, b, scales_a, how_a, _, scales_b, how_b, __, bias, dtype, *rest, **kw):
    """Checks what ScaledBlas.cpp and RowwiseScaledMM.cu do, for a scale a row."""
    (m, k), n, (scale_a,), (scale_b,) = a.shape, b.shape[1], scales_a, scales_b
    operands = [a, b, scale_a, scale_b, *[bias] * (bias is not None)]
    rules = {
        "e4m3 operands": a.dtype == b.dtype == torch.float8_e4m3fn,
        "a bf16 result and bias": dtype == getattr(bias, "dtype", dtype) == torch.bfloat16,
        "row-major times column-major": (a.stride(), b.stride()) == ((k, 1), (1, k)),
        "sizes in sixteens": k % 16 == n % 16 == 0 and m * n * k > 0,
        "an fp32 scale a row": how_a == how_b == _BY_ROW
        and scale_a.dtype == scale_b.dtype == torch.float32,
        "scales of [m, 1] and [1, n]": (scale_a.shape, scale_b.shape) == ((m, 1), (1, n)),
        "dense scales": (*scale_a.stride(), scale_b.stride(1)) == (1, 1, 1),
        "aligned memory": all(t.storage_offset() * t.element_size() % 16 == 0 for t in operands),
    }
    _require(op, rules)
    CALLS["scaled matmuls"] += 1
    with torch._C._DisableAutocast():
        result = torch.mm(a.float(), b.float()) * scale_a * scale_b
    return (result if bias is None else result + bias).to(dtype)


def _scaled_groups(op, a, b, scales_a, how_a, _, scales_b, how_b, __, ends, *rest, **kw):
    """Checks what GroupedBlas.cpp and GroupMMCommon.cuh do."""
    (scale_a,), (scale_b,), bounds = scales_a, scales_b, [0, *ends.inner.tolist()]
    groups, cuts_sums = [slice(*pair) for pair in itertools.pairwise(bounds)], b.ndim == 2
    count, (m, k), n = len(groups), a.shape, b.shape[-1]
    shapes = ((count * m,), (count * n,)) if cuts_sums else ((m,), (count, n))
    rules = {
        "Hopper": torch.cuda.get_device_capability()[0] == 9,
        "e4m3 operands": a.dtype == b.dtype == torch.float8_e4m3fn,
        "row-major times column-major": (a.stride(), b.stride()[-2:]) == ((k, 1), (1, k)),
        "sizes in sixteens": k % 16 == n % 16 == 0,
        "an fp32 scale a row": how_a == how_b == _BY_ROW
        and scale_a.dtype == scale_b.dtype == torch.float32,
        f"scales of {shapes}": (scale_a.shape, scale_b.shape) == shapes,
        "dense scales": scale_a.is_contiguous() and scale_b.is_contiguous(),
        "int32 ends within the rows": ends.dtype == torch.int32 and bounds[-1] <= (m, k)[cuts_sums],
        "summed groups in sixteens, none empty": not cuts_sums
        or all(g.start < g.stop and g.stop % 16 == 0 for g in groups),
    }
    _require(op, rules)
    CALLS["grouped scaled matmuls"] += 1
    a, b, scale_b = a.float(), b.float(), scale_b.view(count, 1, n)
    with torch._C._DisableAutocast():
        if cuts_sums:
            products = torch.stack([a[:, own] @ b[own] for own in groups])
            return (products * scale_a.view(count, m, 1) * scale_b).bfloat16()
        products = [a[own] @ b[at] * scale_b[at] for at, own in enumerate(groups)]
        return (torch.cat(products) * scale_a[:, None]).bfloat16()


def _same_dtypes(op, x, shape, weight, *args):
    if weight is not None and weight.dtype != x.dtype:  # The CPU's kernel would take it.
        raise GpuFault(f"{op} got {x.dtype} and {weight.dtype}, at {where()}")
    return run_on_host(op, x, shape, weight, *args)


class _RmsNorm(torch.autograd.Function):
    """One kernel each way, which saves its input and a number a row."""

    @staticmethod
    def forward(ctx, x, weight, eps):
        ctx.eps = eps
        ctx.save_for_backward(x, weight)
        return OnGpu(torch.rms_norm(x.inner, x.shape[-1:], getattr(weight, "inner", None), eps))

    @staticmethod
    def backward(ctx, grad):
        x, weight = (
            t if t is None else t.inner.detach().requires_grad_() for t in ctx.saved_tensors
        )
        with torch.enable_grad(), torch._C._DisableTorchDispatch():
            torch.rms_norm(x, x.shape[-1:], weight, ctx.eps).backward(grad.inner)
        return OnGpu(x.grad), None if weight is None else OnGpu(weight.grad), None


def _rms_norm(x, shape, weight=None, eps=None):
    flat = None if weight is None else weight.flatten().to(x.dtype)
    return _RmsNorm.apply(x.flatten(-len(shape)), flat, eps).view(x.shape)


def can_use(backend, call, debug=False):
    """After sdp_utils.cpp, for an H100."""
    q, k, v = call.query, call.key, call.value
    half, widths = q.element_size() == 2, (q.shape[-1], v.shape[-1])
    grouped = q.shape[1] != k.shape[1]
    if backend not in _cur_sdpa_kernel_backends() or (grouped and not call.enable_gqa):
        return False
    if backend == SDPBackend.MATH:
        return True
    mask = call.attn_mask
    if any(t.stride(-1) != 1 for t in (q, k, v, mask) if t is not None and t.shape[-1] > 1):
        return False
    if backend == SDPBackend.FLASH_ATTENTION:
        square = not call.is_causal or q.shape[2] == k.shape[2]
        return half and mask is None and square and widths[0] == widths[1] <= 256
    aligned = all(width * q.element_size() % 16 == 0 for width in widths)
    if backend == SDPBackend.CUDNN_ATTENTION:
        return (
            half
            and aligned
            and max(widths) <= 128
            and not (mask is not None and mask.requires_grad)
        )
    return (
        backend == SDPBackend.EFFICIENT_ATTENTION
        and aligned
        and q.element_size() <= 4
        and not grouped
    )


def _attention(q, k, v, mask=None, dropout=0.0, causal=False, *, scale=None, enable_gqa=False):
    call = torch.backends.cuda.SDPAParams(q, k, v, mask, dropout, causal, enable_gqa)
    backend = next((b for b in _cur_sdpa_kernel_backends(True) if can_use(b, call)), None)
    if backend is None:
        raise GpuFault(f"no attention kernel that is enabled takes this call, at {where()}")
    ATTENTION[backend.name] += 1
    if backend == SDPBackend.EFFICIENT_ATTENTION and mask is not None:
        CALLS["mask copies"] += any(stride % 8 for stride in mask.stride()[:-1])
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -torch.inf)
    unfused = dropout or q.shape[-1] != v.shape[-1] or (mask is not None and mask.requires_grad)
    with torch._C._DisableAutocast():
        if backend == SDPBackend.MATH or unfused:
            return aten._scaled_dot_product_attention_math(
                q, k, v, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa
            )[0]
        return aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, causal, attn_mask=mask, scale=scale
        )[0]


def _checked_resize(resize, storage, size):
    for work in IN_FLIGHT:
        if any(t.untyped_storage() is storage for t in work.reads + work.writes):
            raise GpuFault(f"resize_ at {where()} comes before the wait for {work}")
    resized = resize(storage, size)
    if id(storage) in Gpu._sizes:
        Gpu.note(storage)
    return resized


def install():
    with warnings.catch_warnings(action="ignore"):  # A CUDA build has kernels of its own.
        for op in _FACTORIES:
            _LIBRARY.impl(op, functools.partial(_factory, op), "CUDA")
        # torch.tensor(…, device="cuda") copies where no subclass sees it.
        _LIBRARY.impl("copy_", functools.partial(copy_, aten.copy_.default), "CUDA")
        _LIBRARY.impl("scaled_dot_product_attention", _attention, "AutogradCUDA")
        _LIBRARY.impl("rms_norm", _rms_norm, "AutogradCUDA")
        _LIBRARY.impl("lstm.input", decompositions.lstm_impl, "AutogradCUDA")
        _LIBRARY.impl("gru.input", decompositions.gru_impl, "AutogradCUDA")
    OWN_KERNELS.update(dict.fromkeys((aten._softmax.default, aten._log_softmax.default), _softmax))
    for op in (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default):
        OWN_KERNELS[op] = _softmax_backward
    for op in (aten.mm, aten.addmm, aten.addmm_, aten.bmm):
        OWN_KERNELS[op.default] = _product
    OWN_KERNELS[aten._scaled_mm_v2.default] = _scaled_product
    OWN_KERNELS[aten._scaled_grouped_mm_v2.default] = _scaled_groups
    OWN_KERNELS[aten.native_layer_norm.default] = _same_dtypes
    OWN_KERNELS.update(attention.KERNELS)
    for kind in ("flash", "efficient", "cudnn"):
        backend = getattr(SDPBackend, f"{kind.upper()}_ATTENTION")
        setattr(
            torch.backends.cuda, f"can_use_{kind}_attention", functools.partial(can_use, backend)
        )
    resize = torch.UntypedStorage.resize_
    torch.UntypedStorage.resize_ = lambda storage, size: _checked_resize(resize, storage, size)
    optimizer._foreach_supported_types.append(OnGpu)
    _foreach_utils._foreach_supported_types.append(OnGpu)
    torch.__future__.set_swap_module_params_on_conversion(True)  # Else `.to` would untie weights.
    torch.autograd.set_multithreading_enabled(False)
