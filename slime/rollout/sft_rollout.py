"""Turns conversations into samples, with no engine."""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

from slime.core.errors import UsageError
from slime.core.sample import Sample
from slime.data.loss_masks import MultiTurnLossMaskGenerator
from slime.data.messages import is_trained, normalize_messages
from slime.rollout.groups import Group, flatten
from slime.rollout.hooks import describe
from slime.rollout.state import GenerateState

if TYPE_CHECKING:
    from slime.rollout.images import RolloutImages


def generate_rollout(args: Namespace, rollout_id: int, data_buffer: Any, evaluation: bool = False) -> list[Group]:
    if evaluation:
        raise UsageError("SFT generates nothing that could be evaluated. Name an --eval-function-path.")
    state = GenerateState(args)
    tokenizer = state.tokenizer
    generators: dict[str, MultiTurnLossMaskGenerator] = {}  # a data source may give a sample arguments of its own
    groups = data_buffer.get_samples(args.rollout_batch_size)
    for sample in flatten(groups):
        options = sample.apply_chat_template_kwargs or getattr(args, "apply_chat_template_kwargs", None)
        if repr(options) not in generators:
            generators[repr(options)] = MultiTurnLossMaskGenerator(tokenizer, args.loss_mask_type, options)
        try:
            _fill(sample, generators[repr(options)], state.images)
        except UsageError as error:
            raise UsageError(f"{error} It is {describe(sample)}") from None
    return groups


def check_conversation(prompt: Any) -> None:
    if not isinstance(prompt, list):
        raise UsageError("SFT needs a list of messages, not a string. Name their column with --input-key.")
    if not any(map(is_trained, normalize_messages(prompt))):
        raise UsageError("The conversation has no message of the assistant to train on. Add one, or remove the row.")


def _fill(sample: Sample, masks: MultiTurnLossMaskGenerator, images: "RolloutImages | None") -> None:
    messages: Any = sample.prompt
    check_conversation(messages)
    tools = sample.metadata.get("tools")
    masks.template.check_tools(tools)
    sample.tokens, mask = masks.get_loss_mask(messages, tools)
    if images:  # whose tokens are read and never trained on, in whichever turn
        short, sample.tokens = images.tokens.placeholders(sample.tokens), images.expanded(sample, sample.tokens)
        for before, after in reversed(list(zip(short, images.tokens.placeholders(sample.tokens), strict=True))):
            mask[before.start - 1 : before.stop + 1] = [0] * (len(after) + 2)
    [length] = masks.get_response_lengths([mask])
    sample.response_length = min(length, len(mask) - 1)  # nothing predicts the very first token
    start = len(mask) - sample.response_length
    sample.loss_mask, sample.response = mask[start:], masks.tokenizer.decode(sample.tokens[start:])
    sample.reward, sample.status = 0.0, Sample.Status.COMPLETED
