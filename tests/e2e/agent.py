"""An agent for a random model: two turns in one protocol, then a third in the other, on a history of its own."""

import anthropic
import openai


async def agent(args, sample, base_url):
    messages = [{"role": "user", "content": sample.prompt}]
    async with openai.AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        for _ in range(2):
            reply = await client.chat.completions.create(model="policy", messages=messages)
            messages += [reply.choices[0].message, {"role": "user", "content": "Go on."}]
    if sample.index % 2:
        async with anthropic.AsyncAnthropic(base_url=base_url, api_key="unused") as client:
            summary = [{"role": "user", "content": "Sum it up."}]
            async with client.messages.stream(model="policy", messages=summary, max_tokens=100) as stream:
                await stream.get_final_message()
