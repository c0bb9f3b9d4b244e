"""`--rm-type math`: compares in other processes, because an answer such as 9^{9^{9^9}} never returns."""

import asyncio
import contextlib
import json
import os
import sys
from asyncio.subprocess import PIPE, Process
from typing import Any

from slime.core.errors import RunError
from slime.rollout.rm_hub.math_utils import extract_answer, label_answer, plain_verdict, tidy

_START_SECONDS = 300


class GraderError(Exception):
    """The grader could not tell whether an answer is right."""


class MathGrader:
    """Belongs to one event loop. The processes also end with the thread that runs it."""

    def __init__(self, deadline: float = 10) -> None:
        self._deadline = deadline
        self._processes: set[Process] = set()
        self._idle: asyncio.Queue[Process | None] = asyncio.Queue()  # None: a place whose process has ended

    async def start(self) -> None:
        count = min(4, max(1, (os.cpu_count() or 1) // 4))
        for process in await asyncio.gather(*(self._spawn() for _ in range(count))):
            self._idle.put_nowait(process)

    async def grade(self, response: str, label: Any) -> bool:
        try:
            expected = label_answer(label)
        except ValueError as error:
            raise GraderError(f"the label holds no answer: {error}") from None
        answer = tidy(extract_answer(response) or "")
        verdict = plain_verdict(answer, expected)
        return await self._compare(answer, expected) if verdict is None else verdict

    async def close(self) -> None:
        for process in list(self._processes):
            await self._kill(process)

    async def _compare(self, answer: str, expected: str) -> bool:
        process, reusable = await self._idle.get(), None
        try:
            process = process or await self._spawn()
            reply = await self._ask(process, [answer, expected])
            if "error" not in reply or process.returncode is None:
                reusable = process
            else:
                reusable = await self._spawn()  # now, so that a round ends with as much memory as it began with
        finally:
            self._idle.put_nowait(reusable)
        if "error" in reply:
            raise GraderError(reply["error"])
        return reply["correct"]

    async def _ask(self, process: Process, question: list[str]) -> dict[str, Any]:
        assert process.stdin and process.stdout
        line, cause = b"", "its process ended"
        try:
            process.stdin.write(json.dumps(question).encode() + b"\n")
            line = await asyncio.wait_for(process.stdout.readline(), self._deadline)
        except TimeoutError:
            cause = f"no verdict within {self._deadline:g} s"
        finally:
            if not line:  # also when cancelled: a late verdict would be taken for the next one
                await self._kill(process)
        return json.loads(line) if line else {"error": cause}

    async def _spawn(self) -> Process:
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            "-m",
            "slime.rollout.rm_hub.math_worker",
            stdin=PIPE,
            stdout=PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the owner to handle
        )
        self._processes.add(process)
        assert process.stdout
        with contextlib.suppress(TimeoutError):
            if await asyncio.wait_for(process.stdout.readline(), _START_SECONDS):
                return process
        await self._kill(process)
        raise RunError("The grader of --rm-type math did not start. Check that `import math_verify` works.")

    async def _kill(self, process: Process) -> None:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        self._processes.discard(process)
