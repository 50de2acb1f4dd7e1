"""keyspan in Hugging Face transformers: faster attention, and packed documents that stay apart."""

from keyspan.hf.switch import disable, enable, register

__all__ = ["disable", "enable", "register"]
