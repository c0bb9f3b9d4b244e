"""An engine that says what a test tells it to, and the checks that all tests of agents share."""

import itertools

import anthropic
import openai

END = "<|im_end|>"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Forecast", "parameters": PARAMETERS}}
ANTHROPIC_WEATHER = {"name": "weather", "description": "Forecast", "input_schema": PARAMETERS}


def user(text):
    return {"role": "user", "content": text}


def call(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}", "days": 2}}}}\n</tool_call>'


def openai_client(base_url, api_key="unused"):
    return openai.OpenAI(base_url=base_url, api_key=api_key, http_client=openai.DefaultHttpxClient(verify=False))


def anthropic_client(base_url, api_key="unused"):
    return anthropic.Anthropic(base_url=base_url, api_key=api_key)


class ScriptedEngine:
    """Samples its texts byte by byte, which the tokenizer would never do, so a re-encoding shows."""

    def __init__(self, tokenizer, serve, texts):
        self.tokenizer, self.texts, self.url = tokenizer, iter(texts), serve(self.answer)
        self.bodies, self.turns, self._log_probs = [], [], itertools.count(1)

    async def answer(self, body):
        text, ids = next(self.texts), []
        for token in self.tokenizer.encode(text, add_special_tokens=False):
            is_special = token in self.tokenizer.added_tokens_decoder
            ids += [token] if is_special or token < 256 else self.tokenizer.decode([token]).encode()
        limit = body["sampling_params"]["max_new_tokens"]
        rows = [[-next(self._log_probs) / 1024, token, None] for token in ids[:limit]]
        self.bodies.append(body)
        self.turns.append((body["input_ids"], rows))
        return {"output_token_logprobs": rows, "finish_reason": {"type": "length" if len(ids) >= limit else "stop"}}

    @property
    def prompts(self):
        return [self.tokenizer.decode(ids) for ids, _ in self.turns]

    def check_exact(self, samples):
        """Each sampled token is trained once, with its log-prob, after the very ids that it was sampled after."""
        sampled, trained = [], []
        for prompt, rows in self.turns:
            ids = prompt + [row[1] for row in rows]
            sampled += [(row[0], ids[: len(prompt) + place + 1]) for place, row in enumerate(rows)]
        for sample in samples:
            start = len(sample.tokens) - sample.response_length
            assert len(sample.loss_mask) == len(sample.rollout_log_probs) == sample.response_length
            for place in itertools.compress(itertools.count(), sample.loss_mask):
                trained.append((sample.rollout_log_probs[place], sample.tokens[: start + place + 1]))
        assert sampled
        assert sorted(trained) == sorted(sampled)
