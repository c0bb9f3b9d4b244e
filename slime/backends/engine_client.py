"""The control routes of an engine. Both engines serve SGLang's."""

import base64
import contextlib
import pickle
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import requests

from slime.backends.door.outside import Conversation, Doorstep
from slime.backends.engine_spec import EngineAddress
from slime.core.errors import RunError

DOOR_LOADER = "slime.backends.sglang_utils.door_loader.enter"
WEIGHTS = ("weights",)
CACHES = ("kv_cache", "cuda_graph")
_NO_TENSORS = base64.b64encode(pickle.dumps([])).decode()


class EngineClient:
    def __init__(self, address: EngineAddress, timeout: float = 600) -> None:
        self.address, self._timeout = address, timeout
        self._session = requests.Session()
        self._session.trust_env = False  # a proxy must never see these calls
        self._session.headers["Authorization"] = f"Bearer {address.admin_key}"
        self._knocker = ThreadPoolExecutor(1, thread_name_prefix="door")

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

    def allocator_bytes(self) -> list[int]:
        """By TP rank: the card memory that torch has handed out."""
        with self.visits(draft=False) as conversations:
            return [target.ask("allocator_bytes") for target in conversations]

    def audit_draft(self) -> dict[str, Any] | None:
        """The fields of a `DraftAudit`, or None without a draft. The engine must have its weights."""
        with self.visits(draft=False) as conversations:
            [borrowed] = [target.ask("addresses") for target in conversations]
        with self.visits(draft=True) as conversations:
            audits = [visit.ask("audit", borrowed=borrowed) for visit in conversations if visit.role == "draft"]
        return audits[0] if audits else None

    @contextlib.contextmanager
    def visits(self, *, draft: bool, weight_version: str | None = None) -> Iterator[Iterator[Conversation]]:
        """Has the engine come to its door: for the draft, if asked and if there is one, then for the target.

        The request carries no tensors, so there is no handle that the engine could open twice or never.
        The engine takes on `weight_version` only if the block ends without an error.
        """
        with Doorstep(self.address.door, self.address.name, self._timeout) as doorstep:
            request = self._knocker.submit(
                self.post,
                "update_weights_from_tensor",
                serialized_named_tensors=[_NO_TENSORS],
                load_format=DOOR_LOADER,
                flush_cache=False,
                disable_draft_model=not draft,
            )
            yield doorstep.conversations(request)
        request.result()
        if weight_version is not None:
            self.post("update_weight_version", new_version=weight_version, abort_all_requests=False)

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
