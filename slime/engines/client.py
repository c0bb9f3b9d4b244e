"""The client for an engine's control routes, which are SGLang's in both engines, and for its worker RPC."""

import base64
import contextlib
import functools
import pickle
import pickletools
import socket
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, get_args
from urllib.parse import urlsplit

import requests

from slime.core.errors import RunError
from slime.engines.spec import EngineAddress
from slime.weight_sync.rpc import Listener, LocalListener, NoSession, RemoteListener, Role, Session

WEIGHT_LOADERS = {role: f"slime.engines.sglang.weight_loader.{role}" for role in get_args(Role)}
WEIGHTS = ("weights",)
CACHES = ("kv_cache", "cuda_graph")
_CLOSING_SECONDS = 2


def payload_of(contact: str) -> str:
    """Return one rank's part of a trigger: a pickled list of named tensors, which is all that SGLang passes on.

    The list is empty, or holds an empty tensor named `contact`. That is written out here, so as not to import torch.
    """
    pickled = f"(l(V{contact}\nctorch\nempty\n(I0\ntRta.".encode() if contact else pickle.dumps([])
    return base64.b64encode(pickled).decode()


def contact_in(payload: str) -> str:
    """Undo `payload_of`, without unpickling anything."""
    opcodes = pickletools.genops(base64.b64decode(payload))
    return next((str(argument) for opcode, argument, _ in opcodes if opcode.name == "UNICODE"), "")


class EngineClient:
    def __init__(self, address: EngineAddress, timeout: float = 600) -> None:
        self.address, self._timeout = address, timeout
        self._http = requests.Session()
        self._http.trust_env = False  # a proxy must never see these calls
        self._http.headers["Authorization"] = f"Bearer {address.admin_key}"
        self._trigger_thread = ThreadPoolExecutor(1, thread_name_prefix="trigger")
        self._has_update_sessions = True  # until the engine says that it has no such route

    @property
    def name(self) -> str:
        return self.address.name

    @property
    def tp_size(self) -> int:
        return self.address.tp_size

    def is_up(self) -> bool:
        route = "health" if self.address.is_follower else "model_info"  # a follower of SGLang has no other
        try:
            return self._http.get(f"{self.address.url}/{route}", timeout=5).ok
        except requests.RequestException:
            return False

    def get(self, route: str) -> Any:
        return self._checked(self._send("GET", route)).json()

    def post(self, route: str, **body: Any) -> Any:
        reply = self._checked(self._send("POST", route, body))
        return reply.json() if reply.content else None

    def flush_cache(self) -> None:
        """Empty the prefix cache. This waits until the engine is idle: a release while it is busy would kill SGLang."""
        deadline = time.monotonic() + min(self._timeout, 60)
        while (reply := self._send("GET", "flush_cache")).status_code == 400 and time.monotonic() < deadline:
            time.sleep(0.02)
        self._checked(reply)

    def release(self, tags: tuple[str, ...] = (*WEIGHTS, *CACHES)) -> None:
        self.post("release_memory_occupation", tags=list(tags))

    def resume(self, tags: tuple[str, ...]) -> None:
        self.post("resume_memory_occupation", tags=list(tags))

    def name_version(self, version: int) -> None:
        """Set the `weight_version` that the engine reports."""
        self.post("update_weight_version", new_version=str(version), abort_all_requests=False)

    def load_folder(self, folder: str, version: int) -> None:
        """Have a stock SGLang server load a Hugging Face folder by itself."""
        self.flush_cache()
        self.post("update_weights_from_disk", model_path=folder, load_format="auto", weight_version=str(version))

    def allocator_bytes(self) -> list[int]:
        """Return the GPU memory that torch has allocated in each TP rank."""
        return self.ask_ranks("allocator_bytes")

    def audit_draft(self) -> dict[str, Any] | None:
        """Return the fields of a `DraftAudit`, or None without a draft. The engine must have its weights."""
        borrowed = [{"borrowed": addresses} for addresses in self.ask_ranks("addresses")]
        try:
            return _merged(self.ask_ranks("audit", borrowed, role="draft"))
        except NoSession:
            return None

    def ask_ranks(
        self, command: str, each: Sequence[dict[str, Any]] = (), role: Role = "target", **common: Any
    ) -> list[Any]:
        """Run a worker command on one model in all TP ranks at once. `each` has further arguments by rank."""
        with self.sessions(role) as sessions:
            for rank, session in enumerate(sessions):
                session.begin(command, **common, **(each[rank] if each else {}))
            return [session.result() for session in sessions]

    @contextlib.contextmanager
    def sessions(self, role: Role = "target") -> Iterator[list[Session]]:
        """Open a worker RPC session with that model in each rank."""
        with contextlib.ExitStack() as stack:
            listeners = [stack.enter_context(self.listen(rank)) for rank in range(self.tp_size)]
            request = stack.enter_context(self.trigger(*listeners, role=role))
            yield [listener.accept(request, role) for listener in listeners]

    def listen(self, rank: int) -> Listener:
        if self.address.local_ranks is None or rank in self.address.local_ranks:
            return LocalListener(self.address.rpc_path, rank, self.name, self._timeout)
        return RemoteListener(self._own_host, rank, self.name, self._timeout)

    @contextlib.contextmanager
    def trigger(self, *listeners: Listener, role: Role = "target") -> Iterator[Future[Any]]:
        """Make every rank connect to its listener. On exit, close `listeners` and wait for the engine's reply."""
        contacts = {listener.rank: listener.contact for listener in listeners}
        request = self._trigger_thread.submit(self._post_empty_update, role, contacts)
        try:
            yield request
        finally:
            for listener in listeners:
                listener.close()
            wait([request], _CLOSING_SECONDS)  # after an error too, or a late rank would join the next session
        request.result()

    @functools.cached_property
    def _own_host(self) -> str:
        """This node's address on the interface that leads to the engine."""
        url = urlsplit(self.address.url)
        try:
            with socket.create_connection((url.hostname, url.port or 80), self._timeout) as probe:
                return str(probe.getsockname()[0])
        except OSError as error:
            raise RunError(f"{self.name} cannot be reached ({error}). See {self.address.log_path}.") from error

    def _post_empty_update(self, role: Role, contacts: dict[int, str]) -> None:
        """Call slime's weight loader. With no tensors, there is no IPC handle that could be opened twice or never."""
        in_update_session = self._begin_update(role)
        # Without `selector`, SGLang also offers the target to the draft's loader, which ignores it.
        choice = {"selector": role} if in_update_session else {"disable_draft_model": role == "target"}
        self.post(
            "update_weights_from_tensor",
            serialized_named_tensors=[payload_of(contacts.get(rank, "")) for rank in range(self.tp_size)],
            load_format=WEIGHT_LOADERS[role],
            flush_cache=False,
            **choice,
        )
        if in_update_session:
            self.post("end_weight_update")

    def _begin_update(self, role: Role) -> bool:
        """Open an update session, or return False if the engine has none. Releases that do also take `selector`."""
        if self._has_update_sessions:
            reply = self._send("POST", "begin_weight_update", {"selector": role})
            self._has_update_sessions = reply.status_code != 404
            if self._has_update_sessions and not reply.ok:  # a call that failed has left its session open
                self._send("POST", "end_weight_update", {})
                self.post("begin_weight_update", selector=role)
        return self._has_update_sessions

    def _send(self, method: str, route: str, body: dict[str, Any] | None = None) -> requests.Response:
        try:
            return self._http.request(method, f"{self.address.url}/{route}", json=body, timeout=self._timeout)
        except requests.RequestException as error:
            raise RunError(
                f"{self.address.name} did not answer /{route} ({type(error).__name__}). See {self.address.log_path}."
            ) from error

    def _checked(self, reply: requests.Response) -> requests.Response:
        if not reply.ok:
            raise RunError(
                f"{self.address.name} refused {reply.request.path_url} with {reply.status_code}: {reply.text[:500]}"
            )
        return reply


def _merged(audits: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Combine the draft audits of an engine's ranks."""
    return {
        "fingerprints": {
            f"{name} (rank {rank})" if rank else name: value
            for rank, audit in enumerate(audits)
            for name, value in audit["fingerprints"].items()
        },
        "borrowed": [name for name in audits[0]["borrowed"] if all(name in audit["borrowed"] for audit in audits)],
        "nbytes": sum(audit["nbytes"] for audit in audits),
    }
