"""An OpenAI and Anthropic endpoint that records an agent's requests as samples. See docs/agents.md."""
