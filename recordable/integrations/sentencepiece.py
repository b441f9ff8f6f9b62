"""SentencePiece, which some tokenizers of transformers are built on. A processor's state is its model."""

from recordable.trust.vetted import vet

__all__: list[str] = []

vet("sentencepiece", "SentencePieceProcessor")
