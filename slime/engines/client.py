"""The control routes of an engine. Both engines serve SGLang's."""

import base64
import contextlib
import pickle
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, get_args

import requests

from slime.core.errors import RunError
from slime.engines.spec import EngineAddress
from slime.weight_sync.rpc import Conversation, Doorstep, NoVisit, Role

DOOR_LOADERS = {role: f"slime.engines.sglang.weight_loader.{role}" for role in get_args(Role)}
WEIGHTS = ("weights",)
CACHES = ("kv_cache", "cuda_graph")
_PARTING_SECONDS = 2
_NO_TENSORS = base64.b64encode(pickle.dumps([])).decode()


class EngineClient:
    def __init__(self, address: EngineAddress, timeout: float = 600) -> None:
        self.address, self._timeout = address, timeout
        self._session = requests.Session()
        self._session.trust_env = False  # a proxy must never see these calls
        self._session.headers["Authorization"] = f"Bearer {address.admin_key}"
        self._knocker = ThreadPoolExecutor(1, thread_name_prefix="door")
        self._has_bracket = True  # until the engine says that it has no such route

    def is_up(self) -> bool:
        try:
            return self._session.get(f"{self.address.url}/model_info", timeout=5).ok
        except requests.RequestException:
            return False

    def post(self, route: str, **body: Any) -> Any:
        reply = self._checked(self._send("POST", route, body))
        return reply.json() if reply.content else None

    def flush_cache(self) -> None:
        """Also waits until the engine is idle: a release while it is busy would kill SGLang."""
        deadline = time.monotonic() + min(self._timeout, 60)
        while (reply := self._send("GET", "flush_cache")).status_code == 400 and time.monotonic() < deadline:
            time.sleep(0.02)
        self._checked(reply)

    def release(self, tags: tuple[str, ...] = (*WEIGHTS, *CACHES)) -> None:
        self.post("release_memory_occupation", tags=list(tags))

    def resume(self, tags: tuple[str, ...]) -> None:
        self.post("resume_memory_occupation", tags=list(tags))

    def name_version(self, version: int) -> None:
        self.post("update_weight_version", new_version=str(version), abort_all_requests=False)

    def allocator_bytes(self) -> list[int]:
        """By TP rank: the card memory that torch has handed out."""
        return self.ask_ranks("allocator_bytes")

    def audit_draft(self) -> dict[str, Any] | None:
        """The fields of a `DraftAudit`, or None without a draft. The engine must have its weights."""
        borrowed = [{"borrowed": addresses} for addresses in self.ask_ranks("addresses")]
        try:
            return _merged(self.ask_ranks("audit", borrowed, role="draft"))
        except NoVisit:
            return None

    def ask_ranks(
        self, command: str, each: Sequence[dict[str, Any]] = (), role: Role = "target", **common: Any
    ) -> list[Any]:
        """Gives a command to one model on all TP ranks at once. `each` has further arguments by rank."""
        with self.visits(role) as conversations:
            for rank, conversation in enumerate(conversations):
                conversation.begin(command, **common, **(each[rank] if each else {}))
            return [conversation.result() for conversation in conversations]

    @contextlib.contextmanager
    def visits(self, role: Role = "target") -> Iterator[list[Conversation]]:
        """Has each rank come to its door with that model."""
        with contextlib.ExitStack() as stack:
            doors = [stack.enter_context(self.doorstep(rank)) for rank in range(self.address.tp_size)]
            request = stack.enter_context(self.knock(*doors, role=role))
            yield [door.admit(request, role) for door in doors]

    def doorstep(self, rank: int) -> Doorstep:
        return Doorstep(f"{self.address.door}{rank}", self.address.name, self._timeout)

    @contextlib.contextmanager
    def knock(self, *doors: Doorstep, role: Role = "target") -> Iterator[Future[Any]]:
        """Somebody must listen at the door of every rank. At the end, closes `doors` and waits for the engine."""
        request = self._knocker.submit(self._call_to_door, role)
        try:
            yield request
        finally:
            for door in doors:
                door.close()
            wait([request], _PARTING_SECONDS)  # after an error too, or a late rank would walk into the next call
        request.result()

    def _call_to_door(self, role: Role) -> None:
        """The request carries no tensors, so there is no handle that the engine could open twice or never."""
        is_bracketed = self._begin_update(role)
        # Without `selector`, SGLang offers a draft's loader the target too, which that loader passes over.
        choice = {"selector": role} if is_bracketed else {"disable_draft_model": role == "target"}
        self.post(
            "update_weights_from_tensor",
            serialized_named_tensors=[_NO_TENSORS] * self.address.tp_size,
            load_format=DOOR_LOADERS[role],
            flush_cache=False,
            **choice,
        )
        if is_bracketed:
            self.post("end_weight_update")

    def _begin_update(self, role: Role) -> bool:
        """False if the engine has no bracket around updates. The releases that have it also have `selector`."""
        if self._has_bracket:
            reply = self._send("POST", "begin_weight_update", {"selector": role})
            self._has_bracket = reply.status_code != 404
            if self._has_bracket and not reply.ok:  # a call that failed has left its bracket open
                self._send("POST", "end_weight_update", {})
                self.post("begin_weight_update", selector=role)
        return self._has_bracket

    def _send(self, method: str, route: str, body: dict[str, Any] | None = None) -> requests.Response:
        try:
            return self._session.request(method, f"{self.address.url}/{route}", json=body, timeout=self._timeout)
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
    return {
        "fingerprints": {
            name + f" (rank {rank})" * bool(rank): value
            for rank, audit in enumerate(audits)
            for name, value in audit["fingerprints"].items()
        },
        "borrowed": [name for name in audits[0]["borrowed"] if all(name in audit["borrowed"] for audit in audits)],
        "nbytes": sum(audit["nbytes"] for audit in audits),
    }
