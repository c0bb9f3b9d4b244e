"""An agent that can know a price only by calling its tool. Nothing in it is particular to slime."""

import json
import random
import re

from openai import AsyncOpenAI

PARAMETERS = {"type": "object", "properties": {"item": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "price", "parameters": PARAMETERS}}]
CALL = {"id": "1", "type": "function", "function": {"name": "price", "arguments": '{"item": "tea"}'}}
# A model of 135M parameters has to be shown once.
EXAMPLE = [
    {"role": "user", "content": "Look up the price of tea."},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "31"},
    {"role": "assistant", "content": "It is 31."},
]


async def agent(args, sample, base_url):
    prices = {sample.label: str(random.Random(sample.group_index).randrange(10, 100))}
    messages = [*EXAMPLE, {"role": "user", "content": sample.prompt}]
    async with AsyncOpenAI(base_url=base_url, api_key="unused", timeout=None) as client:
        for _ in range(2):
            reply = await client.chat.completions.create(model="policy", messages=messages, tools=TOOLS)
            message = reply.choices[0].message
            if not message.tool_calls:
                break
            messages.append(message)
            for call in message.tool_calls:
                item = str(json.loads(call.function.arguments).get("item"))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": prices.get(item, "unknown")})
    return float(re.findall(r"\d+", message.content or "") == [prices[sample.label]])
