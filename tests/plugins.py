"""Rewards that random text can earn."""


async def even_tokens(args, sample, **kwargs):
    response = sample.tokens[-sample.response_length :]
    return sum(token % 2 == 0 for token in response) / len(response)
