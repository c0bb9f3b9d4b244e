"""Hides most of an offloaded optimizer's step behind the next forward and backward passes, with the same result.

At RL's learning rates, a step can change few bfloat16 weights. Those are selected during the passes, and only they are
stepped at once. The gradient goes to the host, and the whole state gets the step while the next selection is made.
"""

import contextlib
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import torch

from slime.config import Config
from slime.core import heartbeat
from slime.core.errors import RunError
from slime.core.units import round_up
from slime.layers.weights import Weight
from slime.memory import sizes
from slime.memory.host import private_buffer
from slime.memory.process import settled_allocator_bytes
from slime.trainer.adam_state import AdamState, State, copy_state
from slime.trainer.adamw import VECTOR, AdamWStep, Piece, SelectionKernels, UpdateBound

_ALIGNMENT = 16  # bytes
_NO_UPDATE = UpdateBound(0.0, 0.0, 0.0, 0.0, 1.0, 0.0)


@dataclass
class _Record:
    """What is kept for one piece."""

    grad: torch.Tensor  # on the host. Between two steps it is free, and may hold the selection.
    old: State  # on the host: the index of each selected element, and its value before the step
    count: int = 0  # of those elements
    selection: State | None = None  # their index and state, for the coming step
    is_on_gpu: bool = False  # whether that selection is
    is_sent: bool = False  # whether the coming step's gradient is already on its way
    pending: AdamWStep | None = None  # a step that the weights have had, and the state has not


class DeferredSteps:
    """One learner's deferred steps. The constructor allocates only host memory."""

    def __init__(self, config: Config, placement: sizes.Placement, state: AdamState, device: torch.device) -> None:
        self._state, self._device, self._gpu_bytes = state, device, placement.selection_gpu_bytes
        length, capacity = sizes.deferred_lengths(config, placement, len(state.flat["remainder"]))
        on_gpu = device.type == "cuda"
        self._grads = private_buffer(4 * length, on_gpu).view(torch.float32)
        self._old = {
            "index": private_buffer(4 * capacity, on_gpu).view(torch.int32),
            "values": private_buffer(2 * capacity, on_gpu).view(torch.bfloat16),
        }
        self._kernels = SelectionKernels()
        if on_gpu and config.training.fused_kernels:
            from slime.trainer.adamw_fused import FusedSelectionKernels  # Triton comes only with a CUDA build of torch

            self._kernels = FusedSelectionKernels()
        self._accelerator = torch.get_device_module(device)
        # Each worker takes a piece at a time through its own stream, so uploads and downloads overlap.
        self._streams = [self._accelerator.Stream(priority=-1) for _ in range(sizes.OPTIMIZER_SLOTS)]
        self._download = self._accelerator.Stream()
        self._threads = ThreadPoolExecutor(len(self._streams), thread_name_prefix="optimizer")
        self._workers: list[Future[None]] = []
        self._records: dict[Piece, _Record] = {}
        self._bounds: list[UpdateBound] = []
        self._passes_left: defaultdict[Weight, int] = defaultdict(int)
        self._gpu_room, self._room_lock = torch.empty(0), threading.Lock()
        self.share = 0.0  # of the elements, those whose last step was deferred

    def adopt(self, pieces: Sequence[Piece]) -> None:
        """Give out the host buffers, as far as they go."""
        used = selected = 0
        for piece in pieces:
            length = len(piece.values)
            if length % VECTOR == 0 and used + length <= len(self._grads):
                capacity = length * len(self._old["index"]) // len(self._grads) // VECTOR * VECTOR
                old = {kind: flat[selected : selected + capacity] for kind, flat in self._old.items()}
                self._records[piece] = _Record(self._grads[used : used + length], old)
                used, selected = used + length, selected + capacity

    @contextlib.contextmanager
    def selecting(self, bounds: list[UpdateBound], backward_passes: int) -> Iterator[None]:
        """Complete the last step and select for the next, in the background. The context holds passes and step."""
        self._bounds, waiting = bounds, deque(self._records)
        self._passes_left = defaultdict(lambda: backward_passes)
        with self._accelerator.stream(self._streams[0]):  # so that no tensor of the passes later pins this block
            self._gpu_room = torch.empty(self._gpu_bytes, dtype=torch.uint8, device=self._device)
        for stream in self._streams:
            stream.wait_stream(self._accelerator.current_stream())
        self._workers = [self._threads.submit(self._work, stream, waiting) for stream in self._streams]
        try:
            yield
        finally:
            waiting.clear()
            wait(self._workers)
            self._accelerator.current_stream().wait_stream(self._download)
            self._workers, self._bounds, self._gpu_room = [], [], torch.empty(0)
            for record in self._records.values():
                record.selection, record.is_sent = None, False

    def count_backward_pass(self, pieces: Sequence[Piece]) -> None:
        """Note that a pass has added to one weight's gradient. After the last, start that on its way to the host."""
        self._passes_left[pieces[0].weight] -= 1
        is_last = self._passes_left[pieces[0].weight] == 0
        for piece in pieces:
            if record := self._records.get(piece):
                record.is_sent = False
                if is_last and record.selection and record.is_on_gpu:
                    self._send(piece)

    def step(self, pieces: Sequence[Piece], steps: list[AdamWStep], bounds: list[UpdateBound]) -> list[Piece]:
        """Step the selections, and start their pieces' gradients to the host. Return the pieces that are left."""
        left = []
        for piece in pieces:
            record = self._records.get(piece)
            if not (record and record.selection) or bounds != self._bounds:
                left.append(piece)
                continue
            heartbeat.beat()
            state, record.selection = self._uploaded(record.selection), None
            if len(index := state.pop("index")):
                values = piece.values.index_select(0, index)
                steps[piece.group].apply(values, piece.grad.index_select(0, index), state)
                piece.values.scatter_(0, index.long(), values)
            if not record.is_sent:
                self._send(piece)
            record.pending = steps[piece.group]
        self.share = 1 - sum(len(piece.values) for piece in left) / sum(len(piece.values) for piece in pieces)
        return left

    def complete(self, steady: Callable[[torch.Tensor], torch.Tensor] = lambda view: view) -> None:
        """Bring the whole state up to date. `steady` maps a view of the weights to where they are now."""
        for worker in self._workers:
            worker.result()
        pending = [piece for piece, record in self._records.items() if record.pending]
        for piece in pending:  # one at a time, since the engines may have the GPU
            self._visit(piece, steady(piece.values), None)
        if pending:
            settled_allocator_bytes()

    def _send(self, piece: Piece) -> None:
        record = self._records[piece]
        self._download.wait_stream(self._accelerator.current_stream())
        with self._accelerator.stream(self._download):
            record.grad.copy_(piece.grad, non_blocking=True)
        record.is_sent = True

    def _work(self, stream: Any, waiting: deque[Piece]) -> None:
        with self._accelerator.stream(stream):
            while True:
                try:
                    piece = waiting.popleft()
                except IndexError:
                    return
                self._visit(piece, piece.values, self._bounds[piece.group])

    def _visit(self, piece: Piece, values: torch.Tensor, bound: UpdateBound | None) -> None:
        """Apply a piece's pending step to its state, and select within `bound`. After an error, it can be repeated."""
        heartbeat.beat()
        record, host_state = self._records[piece], self._state.of(piece.span)
        state, values = self._uploaded(host_state), values.to(self._device, non_blocking=True)
        if record.pending:
            old = self._uploaded({kind: flat[: record.count] for kind, flat in record.old.items()})
            grad = record.grad.to(self._device, non_blocking=True, copy=True)
            masters = self._kernels.join(values, state["remainder"], old)
            record.pending.apply_to_masters(masters, grad, state)
        else:
            masters = self._kernels.join(values, state["remainder"], None)
        selection, wrong = self._kernels.split(masters, values, state, bound or _NO_UPDATE, len(record.old["index"]))
        if wrong:
            raise RunError(
                f"{wrong:,} elements of {piece.weight.name} differ from what the last optimizer step should have left. "
                "If a plugin changes weights, add --defer-optimizer-step off. Earlier checkpoints are whole."
            )
        if record.pending:
            copy_state(host_state, state)
            record.pending = None
        if bound and selection:
            self._keep(record, selection)
        (done := self._accelerator.Event()).record()
        done.synchronize()

    def _keep(self, record: _Record, selection: State) -> None:
        """Keep a selection for the step: on the GPU while there is room, or else in place of the piece's gradient."""
        record.count = len(selection["index"])
        old = {kind: flat[: record.count] for kind, flat in record.old.items()}
        copy_state(old, selection)
        del selection["values"]
        nbytes = sum(round_up(tensor.nbytes, _ALIGNMENT) for tensor in selection.values())
        with self._room_lock:
            record.is_on_gpu = 0 < nbytes <= len(self._gpu_room)
            if record.is_on_gpu:
                room, self._gpu_room = self._gpu_room[:nbytes], self._gpu_room[nbytes:]
            else:
                room = record.grad.view(torch.uint8)
                del selection["index"]
        record.selection = {"index": old["index"]}
        for kind, tensor in selection.items():
            record.selection[kind] = room[: tensor.nbytes].view(tensor.dtype).copy_(tensor, non_blocking=True)
            room = room[round_up(tensor.nbytes, _ALIGNMENT) :]

    def _uploaded(self, state: State) -> State:
        return {kind: flat.to(self._device, non_blocking=True, copy=flat.is_cpu) for kind, flat in state.items()}
