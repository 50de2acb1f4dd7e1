"""Self-attention over one long sequence whose positions are dealt out to many processes."""

from keyspan.distributed.attend import attention
from keyspan.distributed.dealing import Costs, costs, deal
from keyspan.distributed.layout import Layout

__all__ = ["Costs", "Layout", "attention", "costs", "deal"]
