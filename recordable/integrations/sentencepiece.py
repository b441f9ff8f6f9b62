"""SentencePiece, which some tokenizers of transformers are built on. A processor's state is its model."""

from recordable.trust.allowlist import allow

__all__: list[str] = []

allow("sentencepiece", "SentencePieceProcessor")
