"""`--rm-type remote_rm`: a server gives the reward."""

import asyncio
import functools
import json
from typing import Any
from urllib.parse import urlsplit

from slime.core.errors import RunError
from slime.core.sample import Sample
from slime.core.units import MIB
from slime.rollout.deadlines import off_the_clock
from slime.rollout.hooks import describe
from slime.rollout.http import request, routing_headers

ATTEMPTS = 10
DEADLINE_SECONDS = 300  # for all of them together
LARGEST_REPLY = 32 * MIB  # a teacher's log-probs of half a million tokens fit
_IN_FLIGHT = 64


async def remote_reward(url: str, sample: Sample, response: str) -> Any:
    """Get a sample's reward from --rm-url. A failure raises, or every reward would be made up."""
    fields = {"prompt": sample.prompt, "response": response, "label": sample.label}
    payload = json.loads(json.dumps(fields, default=str))  # Parquet has decimals and dates
    return await ask_server(url, payload, sample, "--rm-type remote_rm")


async def ask_server(url: str, payload: Any, sample: Sample, asker: str) -> Any:
    turns = _turns(asyncio.get_running_loop())
    with off_the_clock():
        await turns.acquire()
    try:
        async with asyncio.timeout(DEADLINE_SECONDS):
            return await request("POST", url, ATTEMPTS, LARGEST_REPLY, json=payload, headers=routing_headers(url))
    except TimeoutError:
        cause = f"{url} gave no reply within {DEADLINE_SECONDS:g} s"
    except RunError as error:
        cause = str(error)
    finally:
        turns.release()
    parts = urlsplit(url)
    cause = cause.replace(url, f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}")  # without its keys
    raise RunError(f"{asker}: {cause}. Check the server and --rm-url. It failed on {describe(sample)}")


@functools.lru_cache(maxsize=4)
def _turns(loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    return asyncio.Semaphore(_IN_FLIGHT)
