"""Shows the model `requires_grad`, `grad_fn` and `is_leaf` as autograd would have set them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from unittest import mock

from torch._subclasses.fake_tensor import FakeTensor

from autopar.ir.errors import CaptureError
from autopar.ir.primitives import is_capturing, is_traced


class _GradFn:
    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise CaptureError(
            f"it uses grad_fn.{name}, and capture builds no autograd graph. Ask only whether "
            "grad_fn is None, or write a torch.autograd.Function."
        )


_GRAD_FN = _GradFn()


def _if_computed(name: str, answer: Any) -> property:
    """torch's own shape inference, which runs below the tracer, still gets the truth."""
    truth = getattr(FakeTensor, name)
    set_truth: Callable[[Any, Any], None] = truth.__set__

    def read(tensor: Any) -> Any:
        computed = is_traced(tensor) and tensor.tracked.has_history and is_capturing()
        return answer if computed else truth.__get__(tensor)

    return property(read, set_truth)


@contextlib.contextmanager
def showing_history() -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        for name, answer in {"grad_fn": _GRAD_FN, "is_leaf": False, "requires_grad": True}.items():
            patches.enter_context(mock.patch.object(FakeTensor, name, _if_computed(name, answer)))
        yield
