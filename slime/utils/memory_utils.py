"""Memory helpers for plugins, and the guard."""

from slime.memory.guard import Guard
from slime.memory.process import available_memory, clear_memory, print_memory
from slime.memory.snapshot import Violation

Verdict = Violation  # its first name

__all__ = ["Guard", "Verdict", "Violation", "available_memory", "clear_memory", "print_memory"]
