"""All that Ferry changes in a PyTorch such as 2.11, where its group is a Python subclass of ProcessGroup.

The first such group applies the patches. Each leaves other groups to PyTorch's own code.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d as front


@functools.cache
def apply(ours: type) -> object:
    """`ours` is the subclass. The cache keeps the libraries, and so their kernels, alive."""
    _take_shrunk_groups_as_they_are(ours)
    return _route_allgathers(ours), _refuse_symmetric_memory(ours)


def _take_shrunk_groups_as_they_are(ours: Any) -> None:
    original = front._create_shrunk_process_group

    def create_group(child: Any, ranks: list[int], metadata: dict[str, Any], is_default: bool) -> Any:
        if not isinstance(child, ours):
            return original(child, ranks, metadata, is_default)
        child.setGroupName(metadata["new_group_name"])
        child.bound_device_id = metadata["bound_device_id"]
        return child

    front._create_shrunk_process_group = create_group


def _route_allgathers(ours: Any) -> object:
    """Inductor uses this operator, whose kernel goes past a subclass."""
    operator = torch.ops._c10d_functional.all_gather_into_tensor_out.default

    def route(original: Any, keys: Any, input: torch.Tensor, size: int, name: Any, *, out: Any) -> Any:
        group = front._resolve_process_group(name) if isinstance(name, str) else name
        if not isinstance(group, ours):
            return original.call_boxed(keys, input, size, name, out=out)
        c10d._register_work(out, group._allgather_base(out, input))
        return out

    library = torch.library.Library("_c10d_functional", "IMPL")
    for key in ("CPU", "CUDA"):
        original = torch.library.get_kernel(operator, key)
        library.impl(operator, functools.partial(route, original), key, with_keyset=True)
    return library


def _refuse_symmetric_memory(ours: Any) -> object:
    """A subclass has no store in C++, and PyTorch's rendezvous would follow the null pointer."""

    def check(arguments: Iterable[object]) -> None:
        names = [each for each in arguments if isinstance(each, str)]
        if any(name in names and isinstance(group, ours) for group, name in front._world.pg_names.items()):
            raise ValueError(
                f"in PyTorch {torch.__version__}, symmetric memory cannot use a group on Ferry: "
                'give it one from new_group(backend="gloo")'
            )

    def checked(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            check((*arguments, *keywords.values()))
            return function(*arguments, **keywords)

        return call

    def pass_on(operator: Any, keys: Any, *arguments: Any, **keywords: Any) -> Any:
        return operator.redispatch(keys & later_keys, *arguments, **keywords)

    memory = c10d._SymmetricMemory
    for name in ("rendezvous", "empty_strided_p2p"):  # the second keeps a group for the first
        setattr(memory, name, staticmethod(checked(getattr(memory, name))))
    later_keys = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    library = torch.library.Library("symm_mem", "IMPL")
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("symm_mem::"):
            operator = torch._library.utils.lookup_op(name)
            if any(each.name == "group_name" for each in operator._schema.arguments):
                kernel = checked(functools.partial(pass_on, operator))
                library.impl(operator, kernel, "BackendSelect", with_keyset=True)
    return library
