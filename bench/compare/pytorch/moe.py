"""Times ferry.ep's dispatch and combine in bf16, beside PyTorch's permute and all_to_all_single.

Start it with torchrun. Ranks take the GPUs in turn, and those that share one need MPS. A figure is the median
of the batches on the slowest rank, and every result is verified.
"""

import argparse
import itertools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import ferry.ep
import ferry.torch
import torch
import torch.distributed as dist

CALLS, BATCHES = 10, 9

Work = Callable[[], object]


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def largest(mine: float) -> float:
    value = torch.tensor([mine], dtype=torch.float64)
    dist.all_reduce(value, op=dist.ReduceOp.MAX)
    return float(value.item())


def settle() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    dist.barrier()


def microseconds(work: Work, device: Any, in_graph: bool = True) -> float:
    def calls() -> None:
        for _ in range(CALLS):
            work()

    batch: Work = calls
    if device.type == "cuda" and in_graph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            calls()
        batch = graph.replay
    dist.barrier()
    marks: list[Any] = []
    for _ in range(1 + BATCHES):
        batch()
        if device.type == "cuda":
            marks.append(torch.cuda.Event(enable_timing=True))
            marks[-1].record()
        else:
            marks.append(time.perf_counter())
    if device.type == "cuda":
        torch.cuda.synchronize()
        marks = [marks[0].elapsed_time(mark) / 1e3 for mark in marks]
    return largest(statistics.median(b - a for a, b in itertools.pairwise(marks))) / CALLS * 1e6


class Layer:
    """This rank's tokens, and what it must receive. Each expert returns its tokens as they came."""

    def __init__(self, device: Any, tokens: int, hidden: int, experts: int, top_k: int) -> None:
        rank, ranks = dist.get_rank(), dist.get_world_size()
        torch.manual_seed(1)  # every rank draws all ranks' tokens
        x, weights = torch.randn(ranks, tokens, hidden).bfloat16(), torch.rand(ranks, tokens, top_k)
        indices = torch.rand(ranks, tokens, experts).topk(top_k).indices
        self.device, self.experts, self.local = device, experts, experts // ranks
        self.x, self.indices, self.weights = (each[rank].to(device) for each in (x, indices, weights))
        own = range(rank * self.local, (rank + 1) * self.local)
        self.packed = torch.cat([x[(indices == expert).any(2)] for expert in own])
        self.combined = x[rank].float() * weights[rank].sum(1, keepdim=True)

    def verify(self, title: str, packed: Any, combined: Any) -> None:
        is_right = torch.equal(packed.cpu(), self.packed)
        if largest(not (is_right and torch.allclose(combined.cpu().float(), self.combined, rtol=0.02))):
            raise SystemExit(f"{title} gave a wrong result")

    def measure(self, title: str, way: Any, in_graph: bool = True) -> list[float]:
        """Prints a row for an object that has `dispatch`, `combine` and `packed`."""
        way.dispatch(), way.combine()
        steps = way.dispatch, way.combine, lambda: (way.dispatch(), way.combine())
        figures = [microseconds(step, self.device, in_graph) for step in steps]
        self.verify(title, way.packed(), way.combined)
        say(f"{title:44}" + "".join(f"{figure:14.1f}" for figure in figures))
        return figures


class Ferry:
    def __init__(self, layer: Layer, **settings: Any) -> None:
        (tokens, hidden), ranks = layer.x.shape, dist.get_world_size()
        size = ferry.ep.Buffer.get_low_latency_rdma_size_hint(tokens, hidden, ranks, layer.experts)
        self.layer, self.buffer = layer, ferry.ep.Buffer(dist.group.WORLD, 0, size, True, **settings)

    def dispatch(self) -> None:
        layer = self.layer
        self.rows, self.counts, self.handle, _, _ = self.buffer.low_latency_dispatch(
            layer.x, layer.indices, len(layer.x), layer.experts, use_fp8=False
        )

    def combine(self) -> None:
        indices, weights = self.layer.indices, self.layer.weights
        self.combined = self.buffer.low_latency_combine(self.rows, indices, weights, self.handle)[0]

    def packed(self) -> Any:
        self.buffer.check()
        return torch.cat([rows[:count] for rows, count in zip(self.rows, self.counts.tolist(), strict=True)])


class Permute:
    """As in Ferry, a token crosses to a rank once. With `is_routed`, the indices are worked out only once.

    The sums are products with dense matrices, since `embedding_bag` takes many times as long as a copy.
    """

    def __init__(self, layer: Layer, group: Any, is_routed: bool) -> None:
        self.layer, self.group, self.is_routed = layer, group, is_routed
        self.route()
        # Under MPS, a first product can wait for other ranks' kernels, while those wait for this rank.
        for matrix in (self.weights, self.returns):
            settle()
            torch.matmul(matrix, layer.x.new_zeros(matrix.shape[1], layer.x.shape[1]))
        settle()

    def exchange(self, rows: Any, received: list[int], sent: list[int]) -> Any:
        output = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(output, rows, received, sent, group=self.group)
        return output

    def route(self) -> None:
        """The host must wait for the sizes, so no graph can hold this."""
        layer, ranks = self.layer, self.group.size()
        goes = torch.zeros(len(layer.x), ranks, dtype=torch.bool, device=layer.device)
        goes.scatter_(1, layer.indices // layer.local, True)
        counts = goes.sum(0)
        self.sent, self.received = torch.stack(
            [counts, self.exchange(counts, [1] * ranks, [1] * ranks)]
        ).tolist()
        self.tokens = goes.T.nonzero_static(size=sum(self.sent))[:, 1].contiguous()
        self.returns = (self.tokens == torch.arange(len(layer.x), device=layer.device)[:, None]).bfloat16()

        choices = torch.stack([layer.indices.float(), layer.weights], 1)[self.tokens]
        experts, weights = self.exchange(choices, self.received, self.sent).unbind(1)
        row, place = (experts // layer.local == self.group.rank()).nonzero().unbind(1)
        order = experts[row, place].argsort(stable=True)
        self.sources = row[order]
        is_source = self.sources == torch.arange(len(experts), device=layer.device)[:, None]
        self.weights = is_source * weights[row, place][order].bfloat16()

    def dispatch(self) -> None:
        if not self.is_routed:
            self.route()
        self.pack(self.exchange(self.layer.x.index_select(0, self.tokens), self.received, self.sent))

    def pack(self, received: Any) -> None:
        self.rows = received.index_select(0, self.sources)

    def partial_sums(self) -> Any:
        return self.weights @ self.rows

    def combine(self) -> None:
        self.combined = self.returns @ self.exchange(self.partial_sums(), self.sent, self.received)

    def packed(self) -> Any:
        return self.rows


def print_heading(layer: Layer) -> None:
    place = torch.cuda.get_device_name() if layer.device.type == "cuda" else "the CPU"
    say(f"PyTorch {torch.__version__}, {dist.get_world_size()} ranks, on {place}")
    say(f"{'':44}{'dispatch (us)':>14}{'combine (us)':>14}{'both (us)':>14}")
    source = layer.packed.to(layer.device)
    target = torch.empty_like(source)
    say(f"{'a copy of the packed bytes':44}{microseconds(lambda: target.copy_(source), layer.device):14.1f}")


def measure_ferry(layer: Layer, title: str = "ferry.ep", **settings: Any) -> None:
    way = Ferry(layer, **settings)
    layer.measure(title, way)
    way.buffer.destroy()


def measure_pytorch(layer: Layer, backend: str) -> None:
    if backend == "nccl" and int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
        say("NCCL lets ranks share a GPU only if it takes them for several nodes, so it uses sockets.")
        os.environ.update(NCCL_HOSTID=f"rank{dist.get_rank()}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
    group = dist.new_group(backend=backend)
    layer.measure(f"PyTorch on {backend}", Permute(layer, group, False), in_graph=False)
    layer.measure(f"PyTorch on {backend}, without the routing", Permute(layer, group, True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("tokens", 128), ("hidden", 7168), ("experts", 64), ("top-k", 8)):
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--blocks", type=int, nargs="+", default=[], help="also time ferry.ep with so many")
    flags, ranks = parser.parse_args(), int(os.environ.get("WORLD_SIZE", 0))
    limits = vars(flags).pop("blocks")
    if not ranks:
        parser.error("start it with torchrun")
    if min(*vars(flags).values(), *limits) < 1 or flags.experts % ranks or flags.top_k > flags.experts:
        parser.error(f"all must be positive, and --experts a multiple of {ranks} that is at least --top-k")
    torch.set_num_threads(1)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("gloo")
    layer = Layer(device, **vars(flags))
    print_heading(layer)
    measure_ferry(layer)
    for blocks in limits:
        measure_ferry(layer, f"ferry.ep, {blocks} blocks", blocks=blocks)
    for backend in ("ferry", "nccl" if device.type == "cuda" else "gloo"):
        measure_pytorch(layer, backend)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
