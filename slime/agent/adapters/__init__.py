"""THUDM/slime's adapters, for generate plugins that serve their own agent. --agent-function-path needs none."""

from slime.agent.adapters.common import AnthropicAdapter, BaseAdapter, OpenAIAdapter

__all__ = ["AnthropicAdapter", "BaseAdapter", "OpenAIAdapter"]
