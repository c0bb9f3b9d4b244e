"""The control routes of an engine. Both engines serve SGLang's."""

import base64
import contextlib
import pickle
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import requests

from slime.backends.door.outside import Conversation, Doorstep
from slime.backends.engine_spec import EngineAddress
from slime.core.errors import RunError

DOOR_LOADER = "slime.backends.sglang_utils.door_loader.enter"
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
        self._addresses: list[list[int]] = []  # of the target's weights, by rank

    def is_up(self) -> bool:
        try:
            return self._session.get(f"{self.address.url}/model_info", timeout=5).ok
        except requests.RequestException:
            return False

    def get(self, route: str) -> Any:
        return self._checked(self._send("GET", route)).json()

    def post(self, route: str, **body: Any) -> Any:
        reply = self._checked(self._send("POST", route, body))
        return reply.json() if reply.content else None

    def flush_cache(self) -> None:
        """Also waits until the engine is idle: a release while it is busy would kill SGLang."""
        deadline = time.monotonic() + min(self._timeout, 60)
        while (reply := self._send("GET", "flush_cache")).status_code == 400 and time.monotonic() < deadline:
            time.sleep(0.02)
        self._checked(reply)

    def release(self) -> None:
        self.flush_cache()
        self.post("release_memory_occupation", tags=[*WEIGHTS, *CACHES])

    def resume(self, tags: tuple[str, ...]) -> None:
        self.post("resume_memory_occupation", tags=list(tags))

    def name_version(self, version: int) -> None:
        self.post("update_weight_version", new_version=str(version), abort_all_requests=False)

    def allocator_bytes(self) -> list[int]:
        """By TP rank: the card memory that torch has handed out."""
        return self.ask_ranks("allocator_bytes")

    def audit_draft(self) -> dict[str, Any] | None:
        """The fields of a `DraftAudit`, or None without a draft. The engine must have its weights."""
        audits: list[dict[str, Any]] = []
        for _ in range(2):  # an audit needs the target's addresses, but the target comes after the draft
            known, audits, self._addresses = self._addresses, [], []
            with self.visits(draft=True) as conversations:
                for visit in conversations:
                    if visit.role == "target":
                        self._addresses.append(visit.ask("addresses"))
                    elif known:
                        audits.append(visit.ask("audit", borrowed=known[len(audits)]))
            if known == self._addresses:
                break
        return _merged(audits) if audits else None

    def ask_ranks(self, command: str, each: Sequence[dict[str, Any]] = (), **common: Any) -> list[Any]:
        """Gives a command to the target on all TP ranks at once. `each` has further arguments by rank."""
        with self.visits(draft=False) as conversations:
            targets = list(conversations)
            for rank, target in enumerate(targets):
                target.begin(command, **common, **(each[rank] if each else {}))
            return [target.result() for target in targets]

    @contextlib.contextmanager
    def visits(self, *, draft: bool) -> Iterator[Iterator[Conversation]]:
        """Has each rank come to its door: for the draft, if asked and if there is one, then for the target."""
        with contextlib.ExitStack() as stack:
            doors = [stack.enter_context(self.doorstep(rank)) for rank in range(self.address.tp_size)]
            request = stack.enter_context(self.knock(*doors, draft=draft))
            yield (conversation for door in doors for conversation in door.conversations(request))

    def doorstep(self, rank: int) -> Doorstep:
        return Doorstep(f"{self.address.door}{rank}", self.address.name, self._timeout)

    @contextlib.contextmanager
    def knock(self, *doors: Doorstep, draft: bool) -> Iterator[Future[Any]]:
        """Somebody must listen at the door of every rank. At the end, closes `doors` and waits for the engine.

        The request carries no tensors, so there is no handle that the engine could open twice or never.
        """
        request = self._knocker.submit(
            self.post,
            "update_weights_from_tensor",
            serialized_named_tensors=[_NO_TENSORS] * self.address.tp_size,
            load_format=DOOR_LOADER,
            flush_cache=False,
            disable_draft_model=not draft,
        )
        try:
            yield request
        finally:
            for door in doors:
                door.close()
            wait([request], _PARTING_SECONDS)  # after an error too, or a late rank would walk into the next call
        request.result()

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
