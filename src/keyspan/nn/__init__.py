"""Transformer layers that cannot leak and spend nothing on padding."""

from keyspan.nn.attention import MultiheadAttention, record_weights
from keyspan.nn.cache import KVCache
from keyspan.nn.layers import DecoderLayer, EncoderLayer
from keyspan.nn.rotary import Rotary
from keyspan.nn.stacks import Decoder, Encoder

__all__ = [
    "Decoder",
    "DecoderLayer",
    "Encoder",
    "EncoderLayer",
    "KVCache",
    "MultiheadAttention",
    "Rotary",
    "record_weights",
]
